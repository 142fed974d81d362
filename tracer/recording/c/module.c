/* tracer.recording._native: what is done to packed bodies, as Python functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "counts.h"
#include "join.h"

/* Returns false with an exception set, also if `object` is NULL because of one. */
static bool to_slice(PyObject *object, struct slice *slice)
{
    char *data;
    Py_ssize_t size;
    if (!object || PyBytes_AsStringAndSize(object, &data, &size))
        return false;
    *slice = (struct slice){(uint8_t *)data, (uint8_t *)data + size};
    return true;
}

static PyObject *to_bytes(const uint8_t *data, size_t size)
{
    return PyBytes_FromStringAndSize((const char *)data, (Py_ssize_t)size);
}

/* Takes as many bodies from `start` on as it can. Returns false with an exception set. */
static bool add_bodies(struct joiner *joiner, PyObject *bodies, Py_ssize_t start)
{
    for (Py_ssize_t i = start; i < PyTuple_Size(bodies); i++) {
        struct slice body;
        if (!to_slice(PyTuple_GetItem(bodies, i), &body))
            return false;
        if (!joiner_add(joiner, body))
            break;
    }
    return true;
}

static PyObject *result_of(const struct joiner *joiner)
{
    if (joiner->body_count < 2)
        Py_RETURN_NONE;
    struct buffer output = {0};
    joiner_write(joiner, &output);
    PyObject *result = output.has_failed ? PyErr_NoMemory()
                                         : Py_BuildValue("ny#", (Py_ssize_t)joiner->body_count,
                                                         output.data, (Py_ssize_t)output.size);
    free(output.data);
    return result;
}

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *bodies;
    Py_ssize_t start;
    if (!PyArg_ParseTuple(arguments, "O!n", &PyTuple_Type, &bodies, &start))
        return NULL;
    struct joiner *joiner = calloc(1, sizeof *joiner);
    if (!joiner)
        return PyErr_NoMemory();
    PyObject *result = add_bodies(joiner, bodies, start) ? result_of(joiner) : NULL;
    joiner_clear(joiner);
    free(joiner);
    return result;
}

static PyObject *names_of(const struct counts *counts)
{
    PyObject *names = PyTuple_New((Py_ssize_t)counts->name_count);
    for (size_t i = 0; names && i < counts->name_count; i++) {
        PyObject *name = to_bytes(counts->names[i].at, size_of(counts->names[i]));
        if (!name || PyTuple_SetItem(names, (Py_ssize_t)i, name))
            Py_CLEAR(names);
    }
    return names;
}

/* Returns the body with an empty array in place of a column's values. */
static PyObject *without_values(struct slice packed, const struct column *column)
{
    struct buffer output = {0};
    write_slice(&output, (struct slice){packed.at, column->head.end});
    write_item(&output, ARRAY, 0);
    write_slice(&output, (struct slice){column->content.end, packed.end});
    PyObject *rest = output.has_failed ? PyErr_NoMemory() : to_bytes(output.data, output.size);
    free(output.data);
    return rest;
}

static PyObject *flatten(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *objects[3], *known;
    struct slice packed, kind, name;
    struct counts counts = {0};
    if (!PyArg_ParseTuple(arguments, "OOOO!", &objects[0], &objects[1], &objects[2], &PyTuple_Type,
                          &known) ||
        !to_slice(objects[0], &packed) || !to_slice(objects[1], &kind) || !to_slice(objects[2], &name))
        return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_Size(known) && i < MAX_NAMES; i++)
        if (!to_slice(PyTuple_GetItem(known, i), &counts.names[counts.name_count++]))
            return NULL;
    struct body *body = malloc(sizeof *body);
    if (!body)
        return PyErr_NoMemory();

    const struct table *table = parse_body(packed, body) ? find_table(body, kind) : NULL;
    const struct column *column = table ? find_column(table, name) : NULL;
    PyObject *result;
    if (column && counts_add(&counts, column, table->records))
        result = Py_BuildValue("NnNNNN", without_values(packed, column), table - body->tables,
                               to_bytes(counts.lengths.data, counts.lengths.size),
                               to_bytes(counts.codes.data, counts.codes.size),
                               to_bytes(counts.values.data, counts.values.size), names_of(&counts));
    else
        result = Py_NewRef(Py_None);
    counts_free(&counts);
    free(body);
    return result;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyMethodDef functions[] = {
        {"join", join, METH_VARARGS,
         "join(bodies, start)\n\nJoin a tuple's packed bodies from `start` on, as far as they fit "
         "together. Return how many those are and their joined body, or None if fewer than two."},
        {"flatten", flatten, METH_VARARGS,
         "flatten(body, kind, column, names)\n\nTake a column of counts out of a packed body. "
         "Return the rest of the body, the table's index, and the lengths, codes, values and names "
         "of a Counts, whose names begin with those given. Return None if there is no such column."},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tracer.recording._native",
                                     .m_methods = functions};
    return PyModule_Create(&definition);
}
