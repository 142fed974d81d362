/* tracer.kfd._native: the decoder, the pairer and the pump as Python types. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

#include "native.h"

enum { QUEUE_READ_BYTES = 16384 }; /* READ_SIZE in stream.py */

typedef struct {
    PyObject_HEAD
    union {
        struct decoder decoder;
        struct pairer *pairer;
        struct pump *pump;
    };
} Object;

#define SELF ((Object *)self)
#define METHOD(name) static PyObject *name(PyObject *self, PyObject *arguments __attribute__((unused)))
#define NEW(name) \
    static PyObject *name(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))

static void release(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *wrong(const char *message)
{
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

/* A tuple of the table's columns, or None if it has no rows. */
static PyObject *columns_of(const struct table *table)
{
    if (!table->length)
        Py_RETURN_NONE;
    Py_ssize_t count = (Py_ssize_t)strlen((const char *)table->widths);
    PyObject *columns = PyTuple_New(count);
    for (Py_ssize_t i = 0; columns && i < count; i++) {
        Py_ssize_t size = (Py_ssize_t)(table->length * table->widths[i]);
        PyObject *column = PyBytes_FromStringAndSize(table->columns[i], size);
        if (!column || PyTuple_SetItem(columns, i, column))
            Py_CLEAR(columns);
    }
    return columns;
}

/* (order, [columns, ...]) */
static PyObject *results_of(const struct table *order, const struct table *tables, int count)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *columns = columns_of(&tables[i]);
        if (!columns || PyList_SetItem(list, i, columns))
            Py_CLEAR(list);
    }
    const char *codes = order->length ? order->columns[0] : "";
    return list ? Py_BuildValue("y#N", codes, (Py_ssize_t)order->length, list) : NULL;
}

NEW(lines_new)
{
    unsigned long long page_size;
    int prefixed;
    const uint8_t *codes;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(arguments, "Kpy#", &page_size, &prefixed, &codes, &count))
        return NULL;
    if (count != TIMED_KINDS)
        return wrong("a code is needed for each timed kind");
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self)
        decoder_init(&SELF->decoder, page_size, prefixed, codes);
    return self;
}

METHOD(lines_feed)
{
    const char *data;
    Py_ssize_t size, offset;
    if (!PyArg_ParseTuple(arguments, "y#n", &data, &size, &offset))
        return NULL;
    if (offset < 0 || offset > size)
        return wrong("the offset is outside the data");
    size_t taken = decoder_feed(&SELF->decoder, data + offset, (size_t)(size - offset));
    return SELF->decoder.out_of_memory ? PyErr_NoMemory() : PyLong_FromSize_t((size_t)offset + taken);
}

/* Appends (fd, size, rest) for one read, unless it would block. A failure's size is -errno. */
static bool read_one(struct decoder *decoder, int fd, Py_ssize_t short_bytes, PyObject *held_back,
                     PyObject *reads)
{
    char data[QUEUE_READ_BYTES];
    Py_ssize_t size = read(fd, data, sizeof data), taken = 0;
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return true;
    Py_ssize_t result = size < 0 ? -errno : size;
    size = size < 0 ? 0 : size;

    PyObject *number = PyLong_FromLong(fd);
    int is_held_back = number ? PySet_Contains(held_back, number) : -1;
    Py_XDECREF(number);
    if (is_held_back < 0)
        return false;
    if (!is_held_back && size <= short_bytes)
        taken = (Py_ssize_t)decoder_feed(decoder, data, (size_t)size);
    if (decoder->out_of_memory) {
        PyErr_NoMemory();
        return false;
    }
    PyObject *entry = Py_BuildValue("iny#", fd, result, data + taken, size - taken);
    bool is_added = entry && PyList_Append(reads, entry) == 0;
    Py_XDECREF(entry);
    return is_added;
}

/* `Decoder.read_ready` in decoder.py describes it. */
METHOD(lines_read_ready)
{
    int epoll, most;
    Py_ssize_t short_bytes;
    PyObject *held_back;
    if (!PyArg_ParseTuple(arguments, "iinO", &epoll, &most, &short_bytes, &held_back))
        return NULL;
    if (most < 1)
        return wrong("there must be room for a descriptor");
    struct epoll_event *ready = malloc((size_t)most * sizeof *ready);
    if (!ready)
        return PyErr_NoMemory();
    int count = epoll_wait(epoll, ready, most, 0);
    PyObject *reads = count < 0 && errno != EINTR ? PyErr_SetFromErrno(PyExc_OSError) : PyList_New(0);
    for (int i = 0; reads && i < count; i++)
        if (!read_one(&SELF->decoder, ready[i].data.fd, short_bytes, held_back, reads))
            Py_CLEAR(reads);
    free(ready);
    return reads;
}

METHOD(lines_mark)
{
    unsigned char code;
    if (!PyArg_ParseTuple(arguments, "b", &code))
        return NULL;
    return order_add(&SELF->decoder.order, code) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

METHOD(lines_count)
{
    return PyLong_FromSize_t(SELF->decoder.order.length);
}

METHOD(lines_latest_ns)
{
    return PyLong_FromLongLong(SELF->decoder.latest_ns);
}

METHOD(lines_take)
{
    struct decoder *decoder = &SELF->decoder;
    PyObject *results = results_of(&decoder->order, decoder->tables, TIMED_KINDS);
    if (results) {
        decoder->order.length = 0;
        for (int kind = 0; kind < TIMED_KINDS; kind++)
            decoder->tables[kind].length = 0;
    }
    return results;
}

static void lines_dealloc(PyObject *self)
{
    decoder_free(&SELF->decoder);
    release(self);
}

NEW(pairer_new_object)
{
    const uint8_t *events, *spans, *cutters;
    Py_ssize_t event_count, span_count, cutter_count;
    if (!PyArg_ParseTuple(arguments, "y#y#y#", &events, &event_count, &spans, &span_count, &cutters,
                          &cutter_count))
        return NULL;
    if (event_count != PAIRED_KINDS || span_count != SPAN_KINDS)
        return wrong("a code is needed for each kind of event and span");
    struct timespec now; /* so that no file can be made to collide in the tables */
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t seed = (uint64_t)now.tv_nsec << 32 ^ (uint64_t)(uintptr_t)arguments;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !(SELF->pairer = pairer_new(events, spans, cutters, (size_t)cutter_count, seed))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return self;
}

/* From None, or a tuple of bytes that all hold the same number of rows. */
static bool borrow_events(PyObject *columns, const uint8_t *widths, struct events *events)
{
    for (int i = 0; columns != Py_None && widths[i]; i++) {
        PyObject *column = PyTuple_GetItem(columns, i);
        Py_ssize_t size;
        char *data;
        if (!column || PyBytes_AsStringAndSize(column, &data, &size))
            return false;
        if (!i)
            events->length = (size_t)size / widths[0];
        if ((size_t)size != events->length * widths[i])
            return wrong("the columns differ in length");
        events->columns[i] = data;
    }
    return true;
}

METHOD(pairer_feed_object)
{
    const uint8_t *order;
    const char *cuts;
    Py_ssize_t length, cut_bytes;
    PyObject *tables;
    if (!PyArg_ParseTuple(arguments, "y#Oy#", &order, &length, &tables, &cuts, &cut_bytes))
        return NULL;
    struct events events[PAIRED_KINDS] = {0};
    for (int kind = 0; kind < PAIRED_KINDS; kind++) {
        PyObject *columns = PyTuple_GetItem(tables, kind);
        if (!columns || !borrow_events(columns, EVENT_WIDTHS[kind], &events[kind]))
            return NULL;
    }
    struct table new_order, spans[SPAN_KINDS];
    pairer_results(&new_order, spans);
    enum paired paired = pairer_feed(SELF->pairer, order, (size_t)length, events, cuts,
                                     (size_t)cut_bytes / sizeof(struct cut), &new_order, spans);
    PyObject *results = paired == PAIRED          ? results_of(&new_order, spans, SPAN_KINDS)
                        : paired == PAIR_MISMATCH ? wrong("the order does not match the tables")
                                                  : PyErr_NoMemory();
    table_free(&new_order);
    for (int kind = 0; kind < SPAN_KINDS; kind++)
        table_free(&spans[kind]);
    return results;
}

static void pairer_dealloc(PyObject *self)
{
    pairer_free(SELF->pairer);
    release(self);
}

NEW(pump_new)
{
    PyObject *tuple;
    Py_ssize_t queue_bytes, buffer_bytes;
    if (!PyArg_ParseTuple(arguments, "O!nn", &PyTuple_Type, &tuple, &queue_bytes, &buffer_bytes))
        return NULL;
    size_t count = (size_t)PyTuple_Size(tuple);
    int *fds = calloc(count + 1, sizeof *fds);
    if (!fds)
        return PyErr_NoMemory();
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++)
        fds[i] = PyObject_AsFileDescriptor(PyTuple_GetItem(tuple, (Py_ssize_t)i));
    PyObject *self = PyErr_Occurred() ? NULL : PyType_GenericAlloc(type, 0);
    if (self && !(SELF->pump = pump_start(fds, count, (size_t)queue_bytes, (size_t)buffer_bytes))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    free(fds);
    return self;
}

#define CLOSED wrong("the pump is closed")

METHOD(pump_fileno_object)
{
    return SELF->pump ? PyLong_FromLong(pump_fileno(SELF->pump)) : CLOSED;
}

METHOD(pump_fds_object)
{
    if (!SELF->pump)
        return CLOSED;
    int fds[PUMP_FDS];
    pump_fds(SELF->pump, fds);
    return Py_BuildValue("iii", fds[0], fds[1], fds[2]);
}

METHOD(pump_is_realtime_object)
{
    return SELF->pump ? PyBool_FromLong(pump_is_realtime(SELF->pump)) : CLOSED;
}

METHOD(pump_take_object)
{
    Py_ssize_t most;
    if (!PyArg_ParseTuple(arguments, "n", &most))
        return NULL;
    if (!SELF->pump)
        return CLOSED;
    PyObject *list = PyList_New(0);
    for (struct piece *piece = list ? pump_take(SELF->pump, (size_t)most) : NULL, *next; piece;
         piece = next) {
        PyObject *item = !list ? NULL
                               : Py_BuildValue("Iy#OKOi", piece->source, piece->data,
                                               (Py_ssize_t)piece->size,
                                               piece->is_one_read ? Py_True : Py_False,
                                               (unsigned long long)piece->dropped,
                                               piece->dropped_long_read ? Py_True : Py_False,
                                               piece->error);
        if (!item || PyList_Append(list, item))
            Py_CLEAR(list);
        Py_XDECREF(item);
        next = piece->next;
        free(piece);
    }
    return list;
}

METHOD(pump_stop_object)
{
    if (SELF->pump)
        pump_stop(SELF->pump);
    Py_RETURN_NONE;
}

METHOD(pump_close)
{
    pump_free(SELF->pump);
    SELF->pump = NULL;
    Py_RETURN_NONE;
}

static void pump_dealloc(PyObject *self)
{
    pump_free(SELF->pump);
    release(self);
}

static PyMethodDef lines_methods[] = {
    {"feed", lines_feed, METH_VARARGS, NULL},
    {"read_ready", lines_read_ready, METH_VARARGS, NULL},
    {"mark", lines_mark, METH_VARARGS, NULL},
    {"count", lines_count, METH_NOARGS, NULL},
    {"latest_ns", lines_latest_ns, METH_NOARGS, NULL},
    {"take", lines_take, METH_NOARGS, NULL},
    {0},
};
static PyMethodDef pairer_methods[] = {{"feed", pairer_feed_object, METH_VARARGS, NULL}, {0}};
static PyMethodDef pump_methods[] = {
    {"fileno", pump_fileno_object, METH_NOARGS, NULL},
    {"fds", pump_fds_object, METH_NOARGS, NULL},
    {"is_realtime", pump_is_realtime_object, METH_NOARGS, NULL},
    {"take", pump_take_object, METH_VARARGS, NULL},
    {"stop", pump_stop_object, METH_NOARGS, NULL},
    {"close", pump_close, METH_NOARGS, NULL},
    {0},
};

static bool add_type(PyObject *module, const char *name, newfunc new, destructor dealloc,
                     PyMethodDef *methods)
{
    PyType_Slot slots[] = {{Py_tp_new, new}, {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};
    PyType_Spec spec = {name, sizeof(Object), 0, Py_TPFLAGS_DEFAULT, slots};
    PyObject *type = PyType_FromSpec(&spec);
    bool added = type && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return added;
}

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tracer.kfd._native"};
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        !(add_type(module, "_native.TimedLines", lines_new, lines_dealloc, lines_methods) &&
          add_type(module, "_native.Pairer", pairer_new_object, pairer_dealloc, pairer_methods) &&
          add_type(module, "_native.Pump", pump_new, pump_dealloc, pump_methods)))
        Py_CLEAR(module);
    return module;
}
