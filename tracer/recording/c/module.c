/* tracer.recording._join: the joiner of packed bodies as a Python function. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "join.h"

/* Takes as many bodies from `start` on as it can. Returns false with an exception set. */
static bool add_bodies(struct joiner *joiner, PyObject *bodies, Py_ssize_t start)
{
    for (Py_ssize_t i = start; i < PyTuple_Size(bodies); i++) {
        char *data;
        Py_ssize_t size;
        PyObject *body = PyTuple_GetItem(bodies, i);
        if (!body || PyBytes_AsStringAndSize(body, &data, &size))
            return false;
        if (!joiner_add(joiner, (struct slice){(uint8_t *)data, (uint8_t *)data + size}))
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

PyMODINIT_FUNC PyInit__join(void)
{
    static PyMethodDef functions[] = {
        {"join", join, METH_VARARGS,
         "join(bodies, start)\n\nJoin a tuple's packed bodies from `start` on, as far as they fit "
         "together. Return how many those are and their joined body, or None if fewer than two."},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tracer.recording._join",
                                     .m_methods = functions};
    return PyModule_Create(&definition);
}
