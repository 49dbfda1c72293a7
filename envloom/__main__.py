from envloom.cli import main

main(prog_name="envloom")
