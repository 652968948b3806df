/* Between the runtime's slots and items, and Python's tensors and integers. */
#include "binding.h"

int expect_tensor(const call *c, PyObject *object) {
    PyObject *type = PyObject_Type(object);
    int is_tensor = PyType_IsSubtype(type, c->torch->tensor_type);
    if (!is_tensor) PyErr_Format(PyExc_TypeError, "castiron expected a tensor, and got %R", type);
    Py_DecRef(type);
    return is_tensor ? CI_DONE : CI_STOPPED;
}

/* The slot takes over the reference, which is NULL after an error. */
int fill(call *c, ci_slot *slot, PyObject *tensor, int is_written) {
    int64_t numel = 0;
    if (!(slot->owner = tensor) || expect_tensor(c, tensor)) return CI_STOPPED;
    if ((is_written ? c->torch->data : c->torch->data_to_read)(inner(c, tensor), &slot->data) ||
        (!slot->data && c->torch->numel(inner(c, tensor), &numel)) || numel)
        return stop(PyExc_RuntimeError, "castiron was given a tensor that has no memory of its own");
    return CI_DONE;
}

PyObject *extents(const call *c, const ci_layout *layout, int strides) {
    PyObject *tuple = PyTuple_New(layout->rank);
    for (int dim = 0; tuple && dim < layout->rank; dim++)
        PyTuple_SetItem(tuple, dim, PyLong_FromLongLong(c->run.registers[layout->extents[strides * layout->rank + dim]]));
    return tuple;
}

PyObject *dtype_of(const call *c, const ci_layout *layout) {
    return PyTuple_GetItem(c->torch->dtypes, layout->dtype);
}

/* A new tensor on the storage of one with the layout's dtype. `offset` is in elements. */
PyObject *alias(call *c, PyObject *base, const ci_layout *layout, int64_t offset) {
    int64_t values[2 * layout->rank + 1];
    void *made;
    for (int n = 0; n < 2 * layout->rank; n++) values[n] = c->run.registers[layout->extents[n]];
    if (c->torch->reinterpret(inner(c, base), layout->rank, values, values + layout->rank, offset, &made))
        return PyErr_Format(PyExc_RuntimeError, "castiron computed a shape that no tensor can have");
    PyObject *tensor = c->torch->wrap(made);
    c->torch->discard(made);
    return tensor;
}

static PyObject *view(call *c, const ci_item *item) {
    const ci_layout *layout = ci_layout_of(&c->run, item);
    PyObject *base = c->run.slots[item->slot].owner;
    int64_t offset = c->run.registers[item->value];
    int32_t scalar_type;
    if (!base) return PyErr_Format(PyExc_RuntimeError, "castiron's program uses a tensor that it has released");
    c->torch->dtype(inner(c, base), &scalar_type);
    if (scalar_type != c->torch->scalar_types[layout->dtype] || layout->rank > MAX_RANK || offset % layout->element_bytes)
        return PyObject_CallFunction(c->torch->restride, "OONNL", base, dtype_of(c, layout), extents(c, layout, 0),
                                     extents(c, layout, 1), (long long)offset);
    if (item->kind == CI_WHOLE) {
        Py_IncRef(base);
        return base;
    }
    return alias(c, base, layout, offset / layout->element_bytes);
}

/* Fills a new list or tuple with items, and returns it, or NULL after an error. */
PyObject *gather(call *c, const ci_item *items, int count, PyObject *sequence,
                 int (*set)(PyObject *, intptr_t, PyObject *)) {
    for (int n = 0; sequence && n < count; n++) {
        PyObject *object = c->torch->none;
        if (items[n].kind == CI_NONE) Py_IncRef(object);
        else if (items[n].kind == CI_INTEGER) object = PyLong_FromLongLong(c->run.registers[items[n].value]);
        else object = view(c, &items[n]);
        if (!object) {
            Py_DecRef(sequence);
            return NULL;
        }
        set(sequence, n, object);
    }
    return sequence;
}

int read_integer(PyObject *object, int64_t *value) {
    *value = PyLong_AsLongLong(object);
    return *value == -1 && PyErr_Occurred() ? CI_STOPPED : CI_DONE;
}
