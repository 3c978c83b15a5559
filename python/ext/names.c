/* Rules and matching. */
#include "ext.h"

#include <stdlib.h>

/* Takes over text from the library. */
static PyObject *take_text(wp_status status, char *text, const wp_error *error) {
    PyObject *result = status == WP_OK ? wp_py_text(text) : wp_py_raise(error);
    free(text);
    return result;
}

static PyObject *format_rules(const wp_rules *rules, wp_syntax syntax) {
    wp_error error;
    char *text = NULL;
    wp_status status = wp_rules_format(rules, syntax, &text, &error);
    return take_text(status, text, &error);
}

/* A step is a rule file's path in bytes, a (filter, pattern), or a
 * (from, to, transpose, axes, cast, dtype). */
static int add_step(wp_rules *rules, PyObject *step) {
    wp_rule rule = {.struct_size = sizeof rule};
    wp_error error;
    wp_status status;
    if (PyBytes_Check(step)) {
        status = wp_rules_load(rules, PyBytes_AsString(step), &error);
    } else if (PyObject_Size(step) == 2) {
        int filter = 0;
        if (!PyArg_ParseTuple(step, "is", &filter, &rule.from)) {
            return -1;
        }
        status = wp_rules_filter(rules, (wp_filter)filter, rule.from, &error);
    } else {
        int transpose = 0;
        int cast = 0;
        Py_ssize_t axis_count = 0;
        const char *dtype = NULL;
        if (!PyArg_ParseTuple(step, "szpz#pz", &rule.from, &rule.to, &transpose, &rule.axes,
                              &axis_count, &cast, &dtype)) {
            return -1;
        }
        rule.transpose = transpose;
        rule.axis_count = axis_count > WP_MAX_DIMS ? WP_MAX_DIMS + 1 : (int)axis_count;
        rule.cast = cast;
        rule.dtype = dtype ? wp_dtype_from_name(dtype) : 0;
        status = wp_rules_add(rules, &rule, &error);
    }
    if (status != WP_OK) {
        wp_py_raise(&error);
    }
    return status == WP_OK ? 0 : -1;
}

static wp_rules *make_rules(PyObject *steps) {
    wp_rules *rules = NULL;
    if (wp_rules_new(&rules, NULL) != WP_OK) {
        PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; rules && i < PyList_Size(steps); i++) {
        if (add_step(rules, PyList_GetItem(steps, i)) < 0) {
            wp_rules_free(rules);
            return NULL;
        }
    }
    return rules;
}

static PyObject *to_steps(const wp_rules *rules) {
    PyObject *steps = PyList_New(0);
    const char *pattern;
    const wp_rule *rule;
    for (wp_filter filter = WP_SUBTREE; filter <= WP_SKIP; filter++) {
        for (size_t i = 0; steps && (pattern = wp_rules_pattern(rules, filter, i)); i++) {
            wp_py_append(&steps, Py_BuildValue("is", (int)filter, pattern));
        }
    }
    for (size_t i = 0; steps && (rule = wp_rules_rule(rules, i)); i++) {
        wp_py_append(&steps, Py_BuildValue("sziy#iz", rule->from, rule->to, rule->transpose,
                                           rule->axes, (Py_ssize_t)rule->axis_count, rule->cast,
                                           rule->dtype ? wp_dtype_name(rule->dtype) : NULL));
    }
    return steps;
}

static PyObject *rules_text(PyObject *Py_UNUSED(module), PyObject *steps) {
    wp_rules *rules = make_rules(steps);
    PyObject *text = rules ? format_rules(rules, WP_SYNTAX_FILE) : NULL;
    wp_rules_free(rules);
    return text;
}

static PyObject *read_rules(PyObject *Py_UNUSED(module), PyObject *steps) {
    wp_rules *rules = make_rules(steps);
    PyObject *plain = rules ? to_steps(rules) : NULL;
    wp_rules_free(rules);
    return plain;
}

static PyObject *selects(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *steps = NULL;
    const char *name = NULL;
    wp_rules *rules = PyArg_ParseTuple(arguments, "Os", &steps, &name) ? make_rules(steps) : NULL;
    if (!rules) {
        return NULL;
    }
    wp_error error;
    bool selected = false;
    wp_status status = wp_rules_select(rules, name, &selected, &error);
    wp_rules_free(rules);
    return status == WP_OK ? PyBool_FromLong(selected) : wp_py_raise(&error);
}

static PyObject *node_or_none(wp_reader *reader, const wp_node *node) {
    return node ? wp_py_from_node(reader, node) : Py_NewRef(Py_None);
}

static PyObject *to_pair(const wp_pair *pair, wp_reader *source, wp_reader *target) {
    const wp_pair *filler = pair->tied_to ? pair->tied_to : pair;
    bool loads = pair->outcome == WP_LOADED;
    return Py_BuildValue(
        "izzNNy#zN", (int)pair->outcome, pair->source_name, pair->target_name,
        node_or_none(source, loads ? filler->source : NULL), node_or_none(target, pair->target),
        (const char *)filler->axes, (Py_ssize_t)filler->ndim,
        filler->dtype && filler->dtype != WP_OPAQUE ? wp_dtype_name(filler->dtype) : NULL,
        PyBool_FromLong(filler->cast));
}

static PyObject *to_pairs(const wp_match *found, wp_reader *source, wp_reader *target) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < wp_match_count(found); i++) {
        wp_py_append(&list, to_pair(wp_match_pair(found, i), source, target));
    }
    return list;
}

static PyObject *to_table(const wp_match *found) {
    wp_error error;
    char *text = NULL;
    wp_status status = wp_match_format(found, &text, &error);
    return take_text(status, text, &error);
}

/* None, or the words with which to refuse. They are not raised, so that the report can go along. */
static PyObject *to_refusal(const wp_match *found, bool strict) {
    wp_error error;
    PyThreadState *thread = PyEval_SaveThread();
    wp_status status = wp_match_check(found, strict, WP_SYNTAX_PYTHON, &error);
    if (status == WP_OK) {
        status = wp_match_check_ties(found, &error);
    }
    PyEval_RestoreThread(thread);
    if (status == WP_OK) {
        return Py_NewRef(Py_None);
    }
    return status == WP_MISMATCH ? wp_py_text(error.message) : wp_py_raise(&error);
}

static PyObject *describe(const wp_match *found, wp_reader *source, wp_reader *target,
                          PyObject *strict) {
    wp_error error;
    wp_rules *rules = NULL;
    if (wp_match_propose(found, &rules, &error) != WP_OK) {
        return wp_py_raise(&error);
    }
    PyObject *pairs = to_pairs(found, source, target);
    PyObject *table = pairs ? to_table(found) : NULL;
    PyObject *steps = NULL;
    PyObject *proposal = NULL;
    PyObject *refusal = NULL;
    if (table && (steps = rules ? to_steps(rules) : PyList_New(0))) {
        proposal = rules ? format_rules(rules, WP_SYNTAX_PYTHON) : Py_NewRef(Py_None);
    }
    if (proposal) {
        refusal = strict == Py_None ? Py_NewRef(Py_None) : to_refusal(found, strict == Py_True);
    }
    wp_rules_free(rules);
    /* This takes the references over, also when one is NULL. */
    return Py_BuildValue("NNNNN", pairs, table, proposal, refusal, steps);
}

static PyObject *match(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source_object = NULL;
    PyObject *target_object = NULL;
    PyObject *steps = NULL;
    PyObject *strict = NULL;
    int endings = 0;
    if (!PyArg_ParseTuple(arguments, "OOO!Op", &source_object, &target_object, &PyList_Type, &steps,
                          &strict, &endings)) {
        return NULL;
    }
    wp_reader *source = wp_py_reader_get(source_object);
    wp_reader *target = source && target_object != Py_None ? wp_py_reader_get(target_object) : NULL;
    wp_rules *rules = PyErr_Occurred() ? NULL : make_rules(steps);
    if (!rules) {
        return NULL;
    }
    if (endings) {
        wp_rules_match_endings(rules);
    }
    wp_error error;
    wp_match *found = NULL;
    PyObject *result = wp_match_new(source, target, rules, &found, &error) == WP_OK
                           ? describe(found, source, target, strict)
                           : wp_py_raise(&error);
    wp_match_free(found);
    wp_rules_free(rules);
    return result;
}

static PyObject *dtype_bytes(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    return text ? PyLong_FromSize_t(wp_dtype_bytes(wp_dtype_from_name(text))) : NULL;
}

/* These take no lock on a reader, so it must be one that no other thread has. */
int wp_py_add_names(PyObject *module) {
    static PyMethodDef functions[] = {
        {"rules_text", rules_text, METH_O, NULL}, {"read_rules", read_rules, METH_O, NULL},
        {"selects", selects, METH_VARARGS, NULL}, {"dtype_bytes", dtype_bytes, METH_O, NULL},
        {"match", match, METH_VARARGS, NULL},     {0}};
    if (PyModule_AddStringConstant(module, "GENERATORS_KEY", WP_GENERATORS_KEY) < 0 ||
        PyModule_AddStringConstant(module, "RECIPES_KEY", WP_RECIPES_KEY) < 0 ||
        PyModule_AddStringConstant(module, "ATTRIBUTES_KEY", WP_ATTRIBUTES_KEY) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
