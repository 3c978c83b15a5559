/* The data order, for the loaders. Each call serves a whole batch. */
#include "ext.h"

/* A sample's seeds: for random, NumPy, torch and the dataset's own use. */
enum { SEEDS = 4 };

/* The format "k" stands for uint64_t, which is unsigned long wherever the library builds. */

static PyObject *to_list(const uint64_t *values, size_t count) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++) {
        wp_py_append(&list, PyLong_FromUnsignedLong(values[i]));
    }
    return list;
}

/* The batches in an epoch. */
static PyObject *order_batches(PyObject *Py_UNUSED(module), PyObject *arguments) {
    wp_order order = {.struct_size = sizeof order};
    int drop_last = 0;
    if (!PyArg_ParseTuple(arguments, "kkip", &order.count, &order.batch_size, &order.world_size,
                          &drop_last)) {
        return NULL;
    }
    order.drop_last = drop_last;
    return PyLong_FromUnsignedLong(wp_order_batches(&order, 0));
}

/* A batch's indices and positions, empty after the last, and the position past it. */
static PyObject *order_next(PyObject *Py_UNUSED(module), PyObject *arguments) {
    wp_order order = {.struct_size = sizeof order};
    wp_cursor cursor;
    int shuffle = 0;
    int drop_last = 0;
    if (!PyArg_ParseTuple(arguments, "kkkiippkk", &order.seed, &order.count, &order.batch_size,
                          &order.rank, &order.world_size, &shuffle, &drop_last, &cursor.epoch,
                          &cursor.position)) {
        return NULL;
    }
    order.shuffle = shuffle;
    order.drop_last = drop_last;

    size_t room = order.batch_size < order.count ? order.batch_size : order.count;
    uint64_t *values = PyMem_Calloc(room, 2 * sizeof *values);
    if (!values) {
        return PyErr_NoMemory();
    }
    size_t size = wp_order_next(&order, &cursor, values, values + room);
    PyObject *result =
        Py_BuildValue("NNk", to_list(values, size), to_list(values + room, size), cursor.position);
    PyMem_Free(values);
    return result;
}

/* A stream's shards in the order of an epoch. */
static PyObject *order_shards(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uint64_t seed = 0;
    uint64_t epoch = 0;
    uint64_t count = 0;
    PyObject *list =
        PyArg_ParseTuple(arguments, "kkk", &seed, &epoch, &count) ? PyList_New(0) : NULL;
    for (uint64_t i = 0; list && i < count; i++) {
        wp_py_append(&list, PyLong_FromUnsignedLong(wp_order_index(seed, epoch, count, i)));
    }
    return list;
}

/* Each position's virtual shard, its window's start and size, and its index in that. */
static PyObject *order_stream(PyObject *Py_UNUSED(module), PyObject *arguments) {
    wp_stream stream = {.struct_size = sizeof stream};
    uint64_t epoch = 0;
    uint64_t first = 0;
    Py_ssize_t samples = 0;
    if (!PyArg_ParseTuple(arguments, "kkkkkkkn", &stream.seed, &stream.count,
                          &stream.virtual_shards, &stream.window_samples, &stream.turn_samples,
                          &epoch, &first, &samples)) {
        return NULL;
    }
    PyObject *list = PyList_New(0);
    for (Py_ssize_t i = 0; list && i < samples; i++) {
        wp_stream_place place = wp_stream_locate(&stream, epoch, first + (uint64_t)i);
        wp_py_append(&list, Py_BuildValue("kkkk", place.virtual_shard, place.window_start,
                                          place.window_samples, place.index));
    }
    return list;
}

/* Only `random` can use 64 bits: NumPy refuses them, and torch ignores the upper half. */
static PyObject *seeds_at(uint64_t seed, uint64_t epoch, uint64_t position, uint32_t stream) {
    uint32_t first = stream * SEEDS;
    return Py_BuildValue("kIII", wp_order_seed(seed, epoch, position, first),
                         (unsigned)wp_order_seed(seed, epoch, position, first + 1),
                         (unsigned)wp_order_seed(seed, epoch, position, first + 2),
                         (unsigned)wp_order_seed(seed, epoch, position, first + 3));
}

/* Four unrelated seeds for each position. */
static PyObject *order_seeds(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uint64_t seed = 0;
    uint64_t epoch = 0;
    PyObject *positions = NULL;
    unsigned stream = 0;
    if (!PyArg_ParseTuple(arguments, "kkOI", &seed, &epoch, &positions, &stream)) {
        return NULL;
    }
    PyObject *list = PySequence_List(positions);
    for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
        uint64_t position = PyLong_AsUnsignedLongMask(PyList_GetItem(list, i));
        PyObject *seeds = PyErr_Occurred() ? NULL : seeds_at(seed, epoch, position, stream);
        if (!seeds || PyList_SetItem(list, i, seeds) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

int wp_py_add_order(PyObject *module) {
    static PyMethodDef functions[] = {{"order_batches", order_batches, METH_VARARGS, NULL},
                                      {"order_next", order_next, METH_VARARGS, NULL},
                                      {"order_shards", order_shards, METH_VARARGS, NULL},
                                      {"order_stream", order_stream, METH_VARARGS, NULL},
                                      {"order_seeds", order_seeds, METH_VARARGS, NULL},
                                      {0}};
    return PyModule_AddFunctions(module, functions);
}
