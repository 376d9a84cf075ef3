/*
 * Exposes datapath.h to Python without cffi, which releases the GIL on every call. Releasing it
 * costs more than these verbs, and holding it prevents other threads from closing a queue or
 * region during a call. Pointers are passed as integers; 0 means closed. Loaded by datapath.py.
 */
#include <Python.h>
#include <structmember.h>

#include "work_queue.h"

struct completion {
    PyObject base;
    PyObject *wr_id; /* created eagerly, since nearly every caller reads it */
    struct vc_completion fields;
};

static PyTypeObject *completion_type;
static PyObject *poll_error_type;

static PyObject *create_wr_id(const struct vc_completion *fields)
{
    return PyLong_FromUnsignedLongLong(fields->wr_id);
}

static PyObject *create_completion(const struct vc_completion *fields)
{
    struct completion *self = PyObject_New(struct completion, completion_type);
    if (!self)
        return NULL;
    self->fields = *fields;
    if (!(self->wr_id = create_wr_id(fields)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void completion_free(struct completion *self)
{
    Py_XDECREF(self->wr_id);
    PyObject_Free(self);
    Py_DECREF(completion_type);
}

/* The arguments are in the order of `completion_members`. */
static PyObject *completion_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments,
                                PyObject *keywords)
{
    static char *names[] = {"wr_id",  "status", "opcode",     "byte_len",  "has_imm", "imm",
                            "qp_num", "src_qp", "vendor_err", "timestamp", NULL};
    struct vc_completion fields = {0};
    int has_imm = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|KbbIpIIIIK", names, &fields.wr_id,
                                     &fields.status, &fields.opcode, &fields.byte_len, &has_imm,
                                     &fields.imm, &fields.qp_num, &fields.src_qp,
                                     &fields.vendor_err, &fields.timestamp))
        return NULL;
    fields.has_imm = has_imm;
    return create_completion(&fields);
}

static PyObject *completion_get_new_args(PyObject *self, PyObject *Py_UNUSED(ignored))
{
    const struct vc_completion *fields = &((struct completion *)self)->fields;
    return Py_BuildValue("KbbIiIIIIK", fields->wr_id, fields->status, fields->opcode,
                         fields->byte_len, fields->has_imm, fields->imm, fields->qp_num,
                         fields->src_qp, fields->vendor_err, fields->timestamp);
}

static PyObject *completion_repr(struct completion *self)
{
    const struct vc_completion *fields = &self->fields;
    return PyUnicode_FromFormat(
        "Completion(wr_id=%S, status=%u, opcode=%u, byte_len=%u, qp_num=%u)", self->wr_id,
        fields->status, fields->opcode, fields->byte_len, fields->qp_num);
}

#define FIELD(name, type) {#name, type, offsetof(struct completion, fields.name), READONLY, NULL}

static PyMemberDef completion_members[] = {
    {"wr_id", T_OBJECT_EX, offsetof(struct completion, wr_id), READONLY, NULL},
    FIELD(status, T_UBYTE),
    FIELD(opcode, T_UBYTE),
    FIELD(byte_len, T_UINT),
    FIELD(has_imm, T_BOOL),
    FIELD(imm, T_UINT),
    FIELD(qp_num, T_UINT),
    FIELD(src_qp, T_UINT),
    FIELD(vendor_err, T_UINT),
    FIELD(timestamp, T_ULONGLONG),
    {0},
};

static PyMethodDef completion_methods[] = {
    {"__getnewargs__", completion_get_new_args, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot completion_slots[] = {
    {Py_tp_doc, "A work completion. Fields undefined for its status and opcode are zero."},
    {Py_tp_new, completion_new},
    {Py_tp_dealloc, completion_free},
    {Py_tp_repr, completion_repr},
    {Py_tp_members, completion_members},
    {Py_tp_methods, completion_methods},
    {0},
};

static PyType_Spec completion_spec = {
    .name = "verbs_cffi.verbs.Completion",
    .basicsize = sizeof(struct completion),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = completion_slots,
};

/* Every function here takes two integers. */
static inline bool unpack_arguments(PyObject *const *arguments, Py_ssize_t count,
                                    intptr_t values[2])
{
    if (count != 2) {
        PyErr_BadArgument();
        return false;
    }
    for (int i = 0; i < 2; i++)
        if ((values[i] = PyLong_AsSsize_t(arguments[i])) == -1 && PyErr_Occurred())
            return false;
    return true;
}

static inline PyObject *create_list(PyObject *(*create_item)(const struct vc_completion *),
                                    const struct vc_completion *completions, int count)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *item = create_item(&completions[i]);
        if (!item || PyList_SetItem(list, i, item))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *raise_poll_error(PyObject *cause)
{
    if (cause)
        PyErr_SetObject(poll_error_type, cause);
    Py_XDECREF(cause);
    return NULL;
}

/* A failed completion has no opcode, so it cannot be matched with a send or receive queue. */
static PyObject *report_failed_completions(const struct vc_poller *poller,
                                           const struct vc_completion *completions, int count)
{
    for (int i = 0; i < count; i++)
        if (!completions[i].status)
            vc_release_completed_work(poller, &completions[i], 1);
    return raise_poll_error(create_list(create_completion, completions, count));
}

static inline PyObject *poll_into_list(PyObject *(*create_item)(const struct vc_completion *),
                                       intptr_t poller, intptr_t limit)
{
    struct vc_completion completions[VC_POLL_MAX];
    int count = vc_poll_completions((struct vc_poller *)poller, limit, completions);
    if (count < 0)
        return raise_poll_error(PyLong_FromLong(-count));
    for (int i = 0; i < count; i++)
        if (completions[i].status)
            return report_failed_completions((struct vc_poller *)poller, completions, count);
    if (!count) /* release the GIL, so that busy-polling does not block other threads */
        PyEval_RestoreThread(PyEval_SaveThread());
    else
        vc_release_completed_work((struct vc_poller *)poller, completions, count);
    return create_list(create_item, completions, count);
}

#define DEFINE_FUNCTION(name, result)                                                              \
    static PyObject *py_##name(PyObject *Py_UNUSED(module), PyObject *const *arguments,            \
                               Py_ssize_t count)                                                   \
    {                                                                                              \
        intptr_t values[2];                                                                        \
        return unpack_arguments(arguments, count, values) ? (result) : NULL;                       \
    }

DEFINE_FUNCTION(post_srq_recv,
                PyLong_FromLong(vc_post_srq_recv((void *)values[0], (void *)values[1])))
DEFINE_FUNCTION(poll, poll_into_list(create_completion, values[0], values[1]))
DEFINE_FUNCTION(poll_ids, poll_into_list(create_wr_id, values[0], values[1]))

#define METHOD_ENTRY(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}

static PyMethodDef functions[] = {
    METHOD_ENTRY(post_srq_recv),
    METHOD_ENTRY(poll),
    METHOD_ENTRY(poll_ids),
    {0},
};

static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "_datapath",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__datapath(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && (completion_type = (PyTypeObject *)PyType_FromSpec(&completion_spec)) &&
        (poll_error_type = PyErr_NewException("verbs_cffi.verbs.datapath.PollError", NULL, NULL)) &&
        !PyModule_AddType(module, completion_type) &&
        !PyModule_Add(module, "WorkQueue", vc_create_work_queue_type()) &&
        !PyModule_AddObjectRef(module, "PollError", poll_error_type))
        return module;
    Py_XDECREF(module);
    return NULL;
}
