"""One set of behaviours, for every shard kind over every transport. `table.py` lists them."""
