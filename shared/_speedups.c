/* The loops of a step, compiled. speedups.py says what each does, and does the same in Python.
 *
 * Every array here is C-contiguous, and is laid out by envloom itself, except an env's outputs.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <numpy/ndarraytypes.h> /* for the accessors alone, so NumPy's C API is never loaded */

#define DATA(array) PyArray_DATA((PyArrayObject *)(array))
/* NumPy 2.5's own macro for this needs its C API. */
#define IS_SWAPPED(array) (PyArray_DESCR((PyArrayObject *)(array))->byteorder == NPY_OPPBYTE)
#define FUNCTION(name) \
    static PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t count)
#define EXPECT(number) \
    if (count != number) return PyErr_Format(PyExc_TypeError, "expected %d arguments", number)

/* For loops over whole fields: the loader picks a second build where the CPU has AVX2. */
#if defined(__x86_64__) && defined(__GLIBC__) && (__GNUC__ >= 6 || __clang_major__ >= 14)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

static PyObject *elapsed_name, *limit_name, *gauss_name, *zero;
static PyObject *rows_name, *copiers_name, *per_row_name;

static Py_ssize_t size_of(PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_NDIM(array) ? PyArray_DIM(array, 0) * PyArray_STRIDE(array, 0) : 0;
}

FUNCTION(fence) {
    atomic_thread_fence(memory_order_seq_cst);
    Py_RETURN_NONE;
}

FUNCTION(publish) {
    EXPECT(3);
    Py_buffer *words = PyMemoryView_GET_BUFFER(args[0]), *flags = PyMemoryView_GET_BUFFER(args[2]);
    uint64_t word = PyLong_AsUnsignedLongLong(args[1]);
    int flagged = 0;
    atomic_thread_fence(memory_order_release);
    for (Py_ssize_t k = 0; k < words->shape[0]; k++) ((volatile uint64_t *)words->buf)[k] = word;
    atomic_thread_fence(memory_order_seq_cst);
    for (Py_ssize_t k = 0; k < flags->len; k++) flagged |= ((volatile char *)flags->buf)[k];
    return PyBool_FromLong(flagged);
}

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

FUNCTION(poll_word) {
    EXPECT(3);
    Py_buffer *words = PyMemoryView_GET_BUFFER(args[0]);
    const char *word = words->buf, *end = word + words->shape[0] * words->strides[0];
    uint64_t past = PyLong_AsUnsignedLongLong(args[1]);
    long long deadline = now() + PyLong_AsLongLong(args[2]);
    int in_time;
    Py_BEGIN_ALLOW_THREADS
    do {
        sched_yield();
        while (word != end && *(const volatile uint64_t *)word > past) word += words->strides[0];
    } while ((in_time = now() <= deadline) && word != end);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(in_time);
}

FUNCTION(sleep_on_word) {
    EXPECT(5);
    const volatile uint64_t *word = PyMemoryView_GET_BUFFER(args[0])->buf;
    volatile char *flag = PyMemoryView_GET_BUFFER(args[2])->buf;
    uint64_t past = PyLong_AsUnsignedLongLong(args[1]);
    struct pollfd bell = {.fd = PyLong_AsLong(args[3]), .events = POLLIN};
    int milliseconds = PyLong_AsLong(args[4]);
    char rings[256];
    Py_BEGIN_ALLOW_THREADS
    *flag = 1;
    atomic_thread_fence(memory_order_seq_cst);
    while (*word <= past && poll(&bell, 1, milliseconds) > 0
           && read(bell.fd, rings, sizeof rings) > 0) {}
    *flag = 0;
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(*word > past);
}

FUNCTION(read_field) {
    EXPECT(3);
    PyObject *name = args[1], *frame = PyObject_CallOneArg(args[0], args[2]), *field = NULL;
    PyObject *rows = frame ? PyObject_GetAttr(frame, rows_name) : NULL;
    PyObject *copiers = rows ? PyObject_GetAttr(frame, copiers_name) : NULL, *copier;
    if (copiers && !(field = Py_XNewRef(PyDict_GetItem(rows, name)))
        && (copier = Py_XNewRef(PyDict_GetItem(copiers, name)))) {
        PyObject *copy = PyObject_CallNoArgs(copier);
        /* A copy may let another thread run, which empties the copiers if it lets the slot go. */
        if (copy && PyDict_GET_SIZE(copiers)) field = Py_XNewRef(PyDict_SetDefault(rows, name, copy));
        Py_XDECREF(copy), Py_DECREF(copier);
    }
    if (!field && !PyErr_Occurred()) field = PyObject_CallMethodOneArg(frame, per_row_name, name);
    Py_XDECREF(frame), Py_XDECREF(rows), Py_XDECREF(copiers);
    return field;
}

FUNCTION(all_zero) {
    EXPECT(1);
    char seen = 0;
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(args[0]); k++) {
        Py_buffer *view = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(args[0], k));
        for (Py_ssize_t j = 0; j < view->len; j++) seen |= ((char *)view->buf)[j];
    }
    return PyBool_FromLong(!seen);
}

/* Copies each source to its target, that many of the source's lengths in. */
static void copy_pairs(PyObject *pairs, Py_ssize_t entry) {
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(pairs); k++) {
        PyObject *pair = PyList_GET_ITEM(pairs, k);
        char *target = PyMemoryView_GET_BUFFER(PyTuple_GET_ITEM(pair, 0))->buf;
        Py_buffer *source = PyMemoryView_GET_BUFFER(PyTuple_GET_ITEM(pair, 1));
        memcpy(target + entry * source->len, source->buf, source->len);
    }
}

FUNCTION(copy_all) {
    EXPECT(1);
    copy_pairs(args[0], 0);
    Py_RETURN_NONE;
}

FUNCTION(call_with) {
    if (count < 3) return PyErr_Format(PyExc_TypeError, "expected at least 3 arguments");
    PyObject **own = &PyList_GET_ITEM(args[0], 0);
    char *bytes = PyByteArray_AS_STRING(own[1]);
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(own[0]); k++) {
        Py_buffer *live = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(own[0], k));
        memcpy(live->buf, bytes, live->len);
        bytes += live->len;
    }
    PyObject *gauss = PyDict_GetItem(args[1], gauss_name);
    if (gauss != own[2] && PyDict_SetItem(args[1], gauss_name, own[2])) return NULL;
    PyObject *result = PyObject_Vectorcall(args[2], args + 3, count - 3, NULL);
    bytes = PyByteArray_AS_STRING(own[1]);
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(own[0]); k++) {
        Py_buffer *view = PyMemoryView_GET_BUFFER(PyList_GET_ITEM(own[0], k));
        char *live = view->buf;
        Py_ssize_t tail = view->len - 32;
        if (tail < 0 || memcmp(live, bytes, 32) || memcmp(live + tail, bytes + tail, 32))
            memcpy(bytes, live, view->len);
        bytes += view->len;
    }
    gauss = PyDict_GetItem(args[1], gauss_name); /* which leaves an exception alone */
    if (gauss && gauss != own[2]) Py_SETREF(own[2], Py_NewRef(gauss));
    return result;
}

FUNCTION(record) {
    EXPECT(2);
    copy_pairs(args[0], PyLong_AsSsize_t(args[1]));
    Py_RETURN_NONE;
}

FUNCTION(copy_step) {
    EXPECT(2);
    Py_ssize_t step = PyLong_AsSsize_t(args[1]);
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(args[0]); k++) {
        PyObject **pair = &PyTuple_GET_ITEM(PyList_GET_ITEM(args[0], k), 0);
        PyArrayObject *target = (PyArrayObject *)pair[0];
        char *place = PyArray_BYTES(target) + step * PyArray_STRIDE(target, 0);
        memcpy(place, DATA(pair[1]), size_of(pair[1]));
    }
    Py_RETURN_NONE;
}

/* Rows are one index, or an array of them. */
static Py_ssize_t row_count(PyObject *rows) {
    return PyLong_Check(rows) ? 1 : PyArray_DIM((PyArrayObject *)rows, 0);
}

static Py_ssize_t row_at(PyObject *rows, Py_ssize_t k) {
    if (PyLong_Check(rows)) return PyLong_AsSsize_t(rows);
    return *(npy_intp *)((char *)DATA(rows) + k * PyArray_STRIDE((PyArrayObject *)rows, 0));
}

/* With a constant width, the compiler makes a plain store of each call. */
#define COPY_ROWS(width) for (Py_ssize_t j = 0; j < rows; j++) { \
    Py_ssize_t at = row_at(args[1], j) * (width); \
    if (source) memcpy(target + at, source + at, width); \
    else memset(target + at, 0, width); \
} break

FUNCTION(copy_row) {
    EXPECT(2);
    Py_ssize_t rows = row_count(args[1]);
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(args[0]); k++) {
        PyObject **pair = &PyTuple_GET_ITEM(PyList_GET_ITEM(args[0], k), 0);
        Py_ssize_t width = size_of(pair[0]) / PyArray_DIM((PyArrayObject *)pair[0], 0);
        char *target = DATA(pair[0]), *source = pair[1] == Py_None ? NULL : DATA(pair[1]);
        switch (width) {
            case 1: COPY_ROWS(1);
            case 4: COPY_ROWS(4);
            case 8: COPY_ROWS(8);
            default: COPY_ROWS(width);
        }
    }
    Py_RETURN_NONE;
}

#define TRANSPOSE(type, width) for (Py_ssize_t i = 0; i < rows; i++) \
    for (Py_ssize_t j = 0; j < (width); j++) \
        ((type *)table)[i * (width) + j] = ((const type *)source)[j * rows + i]

WIDE FUNCTION(store_array) {
    EXPECT(2);
    PyArrayObject *target = (PyArrayObject *)args[0], *values = (PyArrayObject *)args[1];
    if (Py_TYPE(values) != Py_TYPE(target) || PyArray_NDIM(values) != PyArray_NDIM(target)
        || IS_SWAPPED(values) || IS_SWAPPED(target)
        || !PyArray_ISALIGNED(values) || !size_of(args[0]))
        Py_RETURN_FALSE;
    for (int axis = 0; axis < PyArray_NDIM(target); axis++)
        if (PyArray_DIM(values, axis) != PyArray_DIM(target, axis)) Py_RETURN_FALSE;
    int from = PyArray_TYPE(values), to = PyArray_TYPE(target);
    int in_order = PyArray_IS_C_CONTIGUOUS(values);
    Py_ssize_t size = size_of(args[0]), rows = PyArray_DIM(target, 0);
    Py_ssize_t width = PyArray_NDIM(target) == 2 ? PyArray_DIM(target, 1) : 0;
    const char *restrict source = DATA(values);
    char *restrict table = DATA(target);
    if (in_order && from == to) memcpy(table, source, size);
    else if (in_order && from == NPY_FLOAT && to == NPY_DOUBLE)
        for (Py_ssize_t i = 0; i < size / 8; i++) ((double *)table)[i] = ((float *)source)[i];
    else if (from != to || !PyArray_IS_F_CONTIGUOUS(values) || width > 8) Py_RETURN_FALSE;
    else if (size == 8 * rows * width) TRANSPOSE(uint64_t, width);
    else if (size != 4 * rows * width) Py_RETURN_FALSE;
    else if (width == 4) TRANSPOSE(uint32_t, 4); /* which compiles to shuffles */
    else TRANSPOSE(uint32_t, width);
    Py_RETURN_TRUE;
}

WIDE FUNCTION(find_rows) {
    EXPECT(4);
    const uint8_t *restrict one = DATA(args[0]), *restrict other = DATA(args[1]);
    npy_intp *restrict rows = DATA(args[3]);
    Py_ssize_t size = size_of(args[0]), found = 0;
    uint8_t least = PyLong_AsLong(args[2]);
    for (Py_ssize_t start = 0; start < size; start += 32) { /* a branch for each row is dear */
        uint32_t hits = 0, width = Py_MIN(32, size - start);
        for (uint32_t j = 0; j < width; j++)
            hits |= (uint32_t)((uint8_t)(one[start + j] | other[start + j]) >= least) << j;
        for (; hits; hits &= hits - 1) rows[found++] = start + __builtin_ctz(hits);
    }
    return PySequence_GetSlice(args[3], 0, found);
}

FUNCTION(share_out) {
    EXPECT(3);
    const int64_t *held = DATA(args[1]);
    Py_ssize_t steps = PyLong_AsSsize_t(args[2]), envs = PyArray_DIM((PyArrayObject *)args[1], 0);
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(args[0]); k++) {
        PyArrayObject *ring = (PyArrayObject *)PyList_GET_ITEM(args[0], k);
        Py_ssize_t last = PyArray_DIM(ring, 0) - 1, entry = PyArray_STRIDE(ring, 0);
        char *part = PyArray_BYTES(ring);
        for (Py_ssize_t i = 0, width = entry / envs; i < envs; i++, part += width)
            memcpy(part + (steps - held[i]) % last * entry, part + last * entry, width);
    }
    Py_RETURN_NONE;
}

#define DIGEST(type) do { \
    const type *words = DATA(args[0]), *weights = DATA(args[1]); \
    for (Py_ssize_t i = 0; i < rows; i++, words += width) { \
        type sum = 0; \
        for (Py_ssize_t j = 0; j < width; j++) sum += 1u * words[j] * weights[j]; \
        ((type *)DATA(args[2]))[i] = sum; \
    } \
} while (0)

WIDE FUNCTION(digest) {
    EXPECT(3);
    PyArrayObject *table = (PyArrayObject *)args[0];
    Py_ssize_t rows = PyArray_DIM(table, 0), width = PyArray_DIM(table, 1);
    switch (PyArray_STRIDE((PyArrayObject *)args[1], 0)) {
        case 8: DIGEST(uint64_t); break;
        case 4: DIGEST(uint32_t); break;
        case 2: DIGEST(uint16_t); break;
        default: DIGEST(uint8_t);
    }
    Py_RETURN_NONE;
}

#define ANY_NAN(type) do { \
    const type *values = DATA(array); \
    for (Py_ssize_t j = 0, n = size_of(array) / sizeof(type); j < n; j++) \
        found |= values[j] != values[j]; \
} while (0)

/* True also for a kind of float that is not looked into here. */
WIDE static int may_hold_nan(PyObject *array) {
    int type = PyArray_TYPE((PyArrayObject *)array), found = 0;
    if (IS_SWAPPED(array)) found = 1;
    else if (type == NPY_FLOAT) ANY_NAN(float);
    else if (type == NPY_DOUBLE) ANY_NAN(double);
    else found = PyTypeNum_ISFLOAT(type);
    return found;
}

WIDE FUNCTION(account) {
    EXPECT(3);
    PyObject **before = &PyTuple_GET_ITEM(args[0], 0), **out = &PyTuple_GET_ITEM(args[1], 0);
    const uint8_t *restrict phases = DATA(before[0]);
    const double *restrict old_returns = DATA(before[1]), *restrict rewards = DATA(out[0]);
    const uint32_t *restrict old_lengths = DATA(before[2]), *restrict old_ids = DATA(before[3]);
    double *restrict returns = DATA(out[1]);
    uint32_t *restrict lengths = DATA(out[2]), *restrict ids = DATA(out[3]);
    float *restrict rounded = DATA(out[4]);
    Py_ssize_t rows = size_of(before[0]);
    int suspect = 0;
#pragma GCC ivdep
    for (Py_ssize_t i = 0; i < rows; i++) {
        union { double value; uint64_t bits; } so_far = {old_returns[i]};
        uint64_t goes_on = -(uint64_t)(phases[i] != 1); /* a mask, so that this is vectorised */
        so_far.bits = (so_far.bits & goes_on) | (~goes_on << 63); /* adding -0.0 changes nothing */
        rounded[i] = (float)rewards[i];
        suspect |= !(fabsf(rounded[i]) < 1e38f);
        returns[i] = so_far.value + rewards[i];
        lengths[i] = (old_lengths[i] & (uint32_t)goes_on) + 1;
        ids[i] = old_ids[i] + 1;
    }
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(args[2]); k++)
        suspect |= may_hold_nan(PyList_GET_ITEM(args[2], k));
    return PyBool_FromLong(suspect);
}

FUNCTION(count_episodes) {
    EXPECT(2);
    PyObject **arrays = &PyTuple_GET_ITEM(args[0], 0);
    double *totals = DATA(arrays[2]);
    Py_ssize_t width = PyArray_DIM((PyArrayObject *)arrays[3], 1), rows = row_count(args[1]);
    for (Py_ssize_t k = 0; k < rows; k++) {
        Py_ssize_t i = row_at(args[1], k), ahead = row_at(args[1], k + 16 < rows ? k + 16 : k);
        __builtin_prefetch((double *)DATA(arrays[3]) + ahead * width + 2, 1);
        double total = ((double *)DATA(arrays[0]))[i], length = ((uint32_t *)DATA(arrays[1]))[i];
        double *row = (double *)DATA(arrays[3]) + i * width;
        totals[2] += 1, totals[3] += total, totals[4] += length;
        if (row[1] == totals[1]) continue;
        double *place = row + 4 + 2 * (Py_ssize_t)row[0] % (width - 4);
        row[1] = totals[1], place[0] = total, place[1] = length;
        row[0] += 1, row[2] += total, row[3] += length;
    }
    Py_RETURN_NONE;
}

/* A dtype that has been copied or unpickled, as a space's often has, is another object. */
static int is_same_dtype(PyArray_Descr *one, PyArray_Descr *other) {
    return one == other || (one->type_num == other->type_num && PyTypeNum_ISNUMBER(one->type_num)
                            && PyArray_ISNBO(one->byteorder) == PyArray_ISNBO(other->byteorder));
}

/* Copies an observation that is an array of the row's own dtype and shape. */
static int store(PyObject *row_object, PyObject *obs_object) {
    PyArrayObject *row = (PyArrayObject *)row_object, *obs = (PyArrayObject *)obs_object;
    if (row_object == Py_None || Py_TYPE(obs_object) != Py_TYPE(row_object)
        || !is_same_dtype(PyArray_DESCR(obs), PyArray_DESCR(row))
        || PyArray_NDIM(obs) != PyArray_NDIM(row) || !PyArray_NDIM(obs)
        || !PyArray_IS_C_CONTIGUOUS(obs))
        return 0;
    for (int axis = 0; axis < PyArray_NDIM(row); axis++)
        if (PyArray_DIM(obs, axis) != PyArray_DIM(row, axis)) return 0;
    memcpy(DATA(row), DATA(obs), size_of(row_object));
    return 1;
}

FUNCTION(store_clean) {
    EXPECT(2);
    return PyBool_FromLong(store(args[0], args[1]) && !may_hold_nan(args[0]));
}

/* What Gymnasium's TimeLimit does around a step, given its attributes. Takes `result`. */
static PyObject *apply_time_limit(PyObject *attributes, PyObject *result) {
    if (!PyTuple_CheckExact(result)) Py_SETREF(result, PySequence_Tuple(result));
    if (!result) return NULL;
    Py_ssize_t size = PyTuple_GET_SIZE(result);
    if (size != 5) {
        Py_DECREF(result);
        return PyErr_Format(PyExc_ValueError, size < 5
            ? "not enough values to unpack (expected 5, got %zd)"
            : "too many values to unpack (expected 5)", size);
    }
    PyObject *elapsed = PyObject_GetItem(attributes, elapsed_name), *limit = NULL;
    PyObject *one = PyLong_FromLong(1);
    int over = -1;
    if (elapsed) Py_SETREF(elapsed, PyNumber_Add(elapsed, one));
    if (elapsed && !PyDict_SetItem(attributes, elapsed_name, elapsed)
        && (limit = PyObject_GetItem(attributes, limit_name)))
        over = PyObject_RichCompareBool(elapsed, limit, Py_GE);
    Py_XDECREF(elapsed), Py_XDECREF(limit), Py_DECREF(one);
    PyObject **items = &PyTuple_GET_ITEM(result, 0);
    if (over)
        Py_SETREF(result, over < 0
            ? NULL : PyTuple_Pack(5, items[0], items[1], items[2], Py_True, items[4]));
    return result;
}

static PyObject *caught(void) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(kind), Py_XDECREF(traceback);
    return error;
}

static int is_flag(PyObject *value) {
    return PyBool_Check(value) || !strcmp(Py_TYPE(value)->tp_name, "numpy.bool");
}

/* Stores a result of the usual types. Returns 0 for any other, and -1 on an error. */
static int take(PyObject *result, PyObject *index, Py_ssize_t i, PyObject **out,
                PyObject *ended, PyObject *infos) {
    if (!PyTuple_CheckExact(result) || PyTuple_GET_SIZE(result) != 5) return 0;
    PyObject **items = &PyTuple_GET_ITEM(result, 0);
    double reward;
    if (PyFloat_Check(items[1])) reward = PyFloat_AS_DOUBLE(items[1]);
    else if (PyLong_CheckExact(items[1])) reward = PyLong_AsDouble(items[1]);
    else return 0;
    if (reward == -1.0 && PyErr_Occurred()) return PyErr_Clear(), 0;
    if (!is_flag(items[2]) || !is_flag(items[3]) || !PyDict_CheckExact(items[4])
        || !store(PyList_GET_ITEM(out[0], i), items[0]))
        return 0;
    ((double *)DATA(out[1]))[i] = reward;
    int terminated = PyObject_IsTrue(items[2]), truncated = PyObject_IsTrue(items[3]);
    if (terminated || truncated) {
        ((uint8_t *)DATA(out[2]))[i] = terminated;
        ((uint8_t *)DATA(out[3]))[i] = truncated;
        if (PyList_Append(ended, index)) return -1;
    }
    if (!PyDict_GET_SIZE(items[4])) return 1;
    PyObject *copy = PyDict_Copy(items[4]);
    int failed = !copy || PyDict_SetItem(infos, index, copy);
    Py_XDECREF(copy);
    return failed ? -1 : 1;
}

FUNCTION(step_envs) {
    EXPECT(9);
    PyObject *indices = args[0], *steppers = args[1], *actions = args[2], *marker = args[3];
    PyObject **out = &PyTuple_GET_ITEM(args[4], 0), *ended = args[5], *infos = args[6];
    PyObject *take_any = args[7], *fail = args[8];
    volatile uint64_t *word = PyMemoryView_Check(marker) ? PyMemoryView_GET_BUFFER(marker)->buf : NULL;
    for (Py_ssize_t k = 0; k < PyList_GET_SIZE(indices); k++) {
        PyObject *index = PyList_GET_ITEM(indices, k), *answer;
        Py_ssize_t i = PyLong_AsSsize_t(index);
        PyObject **stepper = &PyTuple_GET_ITEM(PyList_GET_ITEM(steppers, i), 0);
        PyObject *action = PySequence_GetItem(actions, i);
        if (!action) return NULL;
        if (word) *word = i;
        else if (PyObject_SetItem(marker, zero, index)) return Py_DECREF(action), NULL;
        int limited = stepper[2] != Py_None;
        PyObject *result = PyObject_CallOneArg(stepper[limited], action);
        Py_DECREF(action);
        if (result && limited) result = apply_time_limit(stepper[2], result);
        int taken = result ? take(result, index, i, out, ended, infos) : 0;
        if (taken) {
            Py_DECREF(result);
            if (taken < 0) return NULL;
            continue;
        }
        PyObject *handler = result ? take_any : fail;
        if (!result) result = caught();
        answer = PyObject_CallFunctionObjArgs(handler, index, result, NULL);
        Py_DECREF(result);
        if (!answer) return NULL;
        Py_DECREF(answer);
    }
    Py_RETURN_NONE;
}

#define PUT(type, value) do { type held = (type)(value); memcpy(at, &held, sizeof held); \
    return sizeof held; } while (0)

/* Writes a number as struct's code says. Returns its size, or 0 if it does not fit. */
static size_t put(char *at, char code, PyObject *value) {
    if (code == 'd') PUT(double, PyFloat_AS_DOUBLE(value));
    if (code == '?') PUT(uint8_t, PyObject_IsTrue(value));
    if (code == 'f') PUT(float, PyFloat_AsDouble(value));
    long long whole = PyLong_AsLongLong(value);
    if (whole == -1 && PyErr_Occurred()) return PyErr_Clear(), 0;
    if (code == 'b' || code == 'B') PUT(int8_t, whole);
    if (code == 'h' || code == 'H') PUT(int16_t, whole);
    if (code == 'i' || code == 'I') PUT(int32_t, whole);
    PUT(int64_t, whole);
}

/* Writes an info's index and the values that a table has. Returns their end, or NULL. */
static char *put_row(char *at, PyObject *index, PyObject *info, PyObject *table) {
    PyObject *keys = PyTuple_GET_ITEM(table, 0), *types = PyTuple_GET_ITEM(table, 1), *key, *value;
    const char *codes = PyUnicode_AsUTF8(PyTuple_GET_ITEM(table, 2));
    at += put(at, 'I', index);
    for (Py_ssize_t k = 0, place = 0, size; k < PyTuple_GET_SIZE(keys); k++, at += size) {
        PyObject *wanted = PyTuple_GET_ITEM(keys, k);
        if (!PyDict_Next(info, &place, &key, &value)
            || (PyObject *)Py_TYPE(value) != PyTuple_GET_ITEM(types, k)
            || (key != wanted && (!PyUnicode_CheckExact(key) || PyUnicode_Compare(key, wanted)))
            || !(size = put(at, codes[k], value)))
            return NULL;
    }
    return at;
}

#define WIDTH(table) PyTuple_GET_SIZE(PyTuple_GET_ITEM(table, 0))
#define MOST_BYTES(infos, table) (PyDict_GET_SIZE(infos) * (4 + 8 * WIDTH(table)))

FUNCTION(pack_rows) {
    EXPECT(2);
    PyObject *infos = args[0], *table = args[1], *index, *info;
    char *rows = PyMem_Malloc(MOST_BYTES(infos, table) + 1), *end = rows;
    PyObject *others = rows ? PyList_New(0) : PyErr_NoMemory();
    for (Py_ssize_t place = 0; others && PyDict_Next(infos, &place, &index, &info);) {
        char *next = put_row(end, index, info, table);
        if (next) end = next;
        if (!next || PyDict_GET_SIZE(info) > WIDTH(table)) {
            PyObject *other = Py_BuildValue("On", index, next ? WIDTH(table) : 0);
            if (!other || PyList_Append(others, other)) Py_CLEAR(others);
            Py_XDECREF(other);
        }
    }
    PyObject *packed = others ? Py_BuildValue("y#N", rows, end - rows, others) : NULL;
    PyMem_Free(rows);
    return packed;
}

FUNCTION(put_table) {
    EXPECT(3);
    PyObject *infos = args[0], *table = args[1], *head = PyTuple_GET_ITEM(table, 3), *index, *info;
    Py_buffer *cell = PyMemoryView_GET_BUFFER(args[2]);
    struct { uint64_t message; uint32_t head, rows; } sizes = {.head = PyBytes_GET_SIZE(head)};
    Py_ssize_t start = sizeof sizes + sizes.head;
    if (start + MOST_BYTES(infos, table) > cell->len) Py_RETURN_FALSE;
    char *rows = (char *)cell->buf + start, *end = rows;
    for (Py_ssize_t place = 0; PyDict_Next(infos, &place, &index, &info);)
        if (PyDict_GET_SIZE(info) > WIDTH(table) || !(end = put_row(end, index, info, table)))
            Py_RETURN_FALSE;
    sizes.rows = end - rows, sizes.message = 8 + sizes.head + sizes.rows;
    memcpy(rows - sizes.head, PyBytes_AS_STRING(head), sizes.head);
    memcpy(cell->buf, &sizes, sizeof sizes);
    Py_RETURN_TRUE;
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    METHOD(fence), METHOD(publish), METHOD(poll_word), METHOD(all_zero),
    METHOD(copy_all), METHOD(record), METHOD(copy_row), METHOD(account), METHOD(store_clean),
    METHOD(count_episodes), METHOD(digest), METHOD(step_envs), METHOD(pack_rows),
    METHOD(copy_step), METHOD(call_with), METHOD(share_out), METHOD(store_array),
    METHOD(find_rows), METHOD(put_table), METHOD(read_field), METHOD(sleep_on_word), {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_speedups", NULL, -1, methods};

PyMODINIT_FUNC PyInit__speedups(void) {
    gauss_name = PyUnicode_InternFromString("gauss_next");
    elapsed_name = PyUnicode_InternFromString("_elapsed_steps");
    limit_name = PyUnicode_InternFromString("_max_episode_steps");
    rows_name = PyUnicode_InternFromString("rows");
    copiers_name = PyUnicode_InternFromString("copiers");
    per_row_name = PyUnicode_InternFromString("per_row");
    zero = PyLong_FromLong(0);
    if (PyErr_Occurred()) return NULL;
    return PyModule_Create(&definition);
}
