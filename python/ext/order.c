/* The data order, for the loaders. Each call serves a whole batch. */
#include "ext.h"

/* A sample's seeds: for random, NumPy, torch and the dataset's own use. */
enum { SEEDS = 4 };

/* Steals `item`, which may be NULL after a failure. */
static bool set_item(PyObject *list, size_t index, PyObject *item) {
    return item && PyList_SetItem(list, (Py_ssize_t)index, item) == 0;
}

static PyObject *to_list(const uint64_t *values, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        if (!set_item(list, i, PyLong_FromUnsignedLongLong(values[i]))) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *order_batches(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long count = 0;
    unsigned long long batch_size = 0;
    int world_size = 0;
    int drop_last = 0;
    if (!PyArg_ParseTuple(arguments, "KKip", &count, &batch_size, &world_size, &drop_last)) {
        return NULL;
    }
    wp_order order = {.struct_size = sizeof order,
                      .count = count,
                      .batch_size = batch_size,
                      .world_size = world_size,
                      .drop_last = drop_last};
    return PyLong_FromUnsignedLongLong(wp_order_batches(&order, 0));
}

static PyObject *order_next(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long seed = 0;
    unsigned long long count = 0;
    unsigned long long batch_size = 0;
    unsigned long long epoch = 0;
    unsigned long long position = 0;
    int shuffle = 0;
    int drop_last = 0;
    wp_order order = {.struct_size = sizeof order};
    if (!PyArg_ParseTuple(arguments, "KKKiippKK", &seed, &count, &batch_size, &order.rank,
                          &order.world_size, &shuffle, &drop_last, &epoch, &position)) {
        return NULL;
    }
    order.seed = seed;
    order.count = count;
    order.batch_size = batch_size;
    order.shuffle = shuffle;
    order.drop_last = drop_last;
    wp_cursor cursor = {epoch, position};

    size_t room = batch_size < count ? batch_size : count;
    uint64_t *values = PyMem_Calloc(room, 2 * sizeof *values);
    if (!values) {
        return PyErr_NoMemory();
    }
    size_t size = wp_order_next(&order, &cursor, values, values + room);
    PyObject *indices = to_list(values, size);
    PyObject *positions = indices ? to_list(values + room, size) : NULL;
    PyObject *result =
        positions ? Py_BuildValue("OOK", indices, positions, (unsigned long long)cursor.position)
                  : NULL;
    Py_XDECREF(indices);
    Py_XDECREF(positions);
    PyMem_Free(values);
    return result;
}

static PyObject *order_shards(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long seed = 0;
    unsigned long long epoch = 0;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(arguments, "KKn", &seed, &epoch, &count)) {
        return NULL;
    }
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < (size_t)count; i++) {
        uint64_t shard = wp_order_index(seed, epoch, (uint64_t)count, i);
        if (!set_item(list, i, PyLong_FromUnsignedLongLong(shard))) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyObject *to_tuple(wp_stream_place place) {
    return Py_BuildValue("KKKK", (unsigned long long)place.virtual_shard,
                         (unsigned long long)place.window_start,
                         (unsigned long long)place.window_samples, (unsigned long long)place.index);
}

static PyObject *order_stream(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long seed = 0;
    unsigned long long count = 0;
    unsigned long long virtual_shards = 0;
    unsigned long long window = 0;
    unsigned long long turn = 0;
    unsigned long long epoch = 0;
    unsigned long long first = 0;
    Py_ssize_t samples = 0;
    if (!PyArg_ParseTuple(arguments, "KKKKKKKn", &seed, &count, &virtual_shards, &window, &turn,
                          &epoch, &first, &samples)) {
        return NULL;
    }
    const wp_stream stream = {.struct_size = sizeof stream,
                              .seed = seed,
                              .count = count,
                              .virtual_shards = virtual_shards,
                              .window_samples = window,
                              .turn_samples = turn};
    PyObject *list = PyList_New(samples);
    for (size_t i = 0; list && i < (size_t)samples; i++) {
        if (!set_item(list, i, to_tuple(wp_stream_locate(&stream, epoch, first + i)))) {
            Py_CLEAR(list);
        }
    }
    return list;
}

/* Only `random` can use 64 bits: NumPy refuses them, and torch ignores the upper half. */
static PyObject *seeds_at(uint64_t seed, uint64_t epoch, uint64_t position, uint32_t stream) {
    uint32_t first = stream * SEEDS;
    return Py_BuildValue("KIII", (unsigned long long)wp_order_seed(seed, epoch, position, first),
                         (unsigned)wp_order_seed(seed, epoch, position, first + 1),
                         (unsigned)wp_order_seed(seed, epoch, position, first + 2),
                         (unsigned)wp_order_seed(seed, epoch, position, first + 3));
}

static PyObject *order_seeds(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long seed = 0;
    unsigned long long epoch = 0;
    PyObject *positions = NULL;
    unsigned stream = 0;
    if (!PyArg_ParseTuple(arguments, "KKOI", &seed, &epoch, &positions, &stream)) {
        return NULL;
    }
    PyObject *list = PySequence_List(positions);
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
        uint64_t position = PyLong_AsUnsignedLongLongMask(PyList_GetItem(list, i));
        if (PyErr_Occurred() ||
            !set_item(list, (size_t)i, seeds_at(seed, epoch, position, stream))) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyMethodDef functions[] = {
    {"order_batches", order_batches, METH_VARARGS,
     "order_batches(count, batch_size, world_size, drop_last)\n--\n\nThe batches in an epoch."},
    {"order_next", order_next, METH_VARARGS,
     "order_next(seed, count, batch_size, rank, world_size, shuffle, drop_last, epoch, position)"
     "\n--\n\nA batch's indices and positions, empty after the last, and the position past it."},
    {"order_shards", order_shards, METH_VARARGS,
     "order_shards(seed, epoch, count)\n--\n\nA stream's shards in the order of an epoch."},
    {"order_stream", order_stream, METH_VARARGS,
     "order_stream(seed, count, virtual_shards, window, turn, epoch, first, samples)\n--\n\n"
     "Each position's virtual shard, its window's start and size, and its index in that."},
    {"order_seeds", order_seeds, METH_VARARGS,
     "order_seeds(seed, epoch, positions, stream)\n--\n\nFour unrelated seeds for each position."},
    {NULL, NULL, 0, NULL},
};

int wp_py_add_order(PyObject *module) {
    return PyModule_AddFunctions(module, functions);
}
