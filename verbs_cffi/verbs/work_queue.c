#include <Python.h>

#include "work_queue.h"

enum { BUCKET_COUNT = 1 << 14, INITIAL_CAPACITY = 4 };

/* A queue completes in order, so `work` is finished after `completion_count` completions. */
struct posted_work {
    PyObject *work;
    uint64_t completion_count;
};

struct work_queue {
    PyObject base;
    struct ibv_qp *qp; /* NULL once detached */
    const struct vc_poller *poller;
    uint32_t key;
    struct work_queue *next_in_bucket;
    uint64_t signalled_count, completed_count;
    struct posted_work *ring;
    size_t head, tail, capacity; /* `capacity` is 0 or a power of two */
    size_t depth;
};

/* The attached queues, hashed by `key`. */
static struct work_queue *buckets[BUCKET_COUNT];

static inline uint32_t make_key(uint32_t qp_num, bool is_receive)
{
    return qp_num << 1 | is_receive;
}

static inline struct work_queue *find_queue(const struct vc_poller *poller, uint32_t key)
{
    struct work_queue *queue = buckets[key % BUCKET_COUNT];
    while (queue && (queue->key != key || queue->poller != poller))
        queue = queue->next_in_bucket;
    return queue;
}

static inline struct posted_work *get_entry(const struct work_queue *queue, size_t index)
{
    return &queue->ring[index & (queue->capacity - 1)];
}

static inline bool is_oldest_finished(const struct work_queue *queue)
{
    return queue->head != queue->tail &&
           get_entry(queue, queue->head)->completion_count <= queue->completed_count;
}

void vc_release_completed_work(const struct vc_poller *poller,
                               const struct vc_completion *completions, int count)
{
    for (int i = 0; i < count; i++) {
        uint32_t key = make_key(completions[i].qp_num, completions[i].opcode & IBV_WC_RECV);
        struct work_queue *queue = find_queue(poller, key);
        if (queue)
            queue->completed_count++;
        while (queue && is_oldest_finished(queue)) {
            PyObject *work = get_entry(queue, queue->head++)->work;
            bool has_more = is_oldest_finished(queue);
            Py_DECREF(work); /* a finalizer may free `queue` */
            queue = has_more ? find_queue(poller, key) : NULL;
        }
    }
}

static bool grow_ring(struct work_queue *queue)
{
    size_t capacity = queue->capacity ? 2 * queue->capacity : INITIAL_CAPACITY;
    struct posted_work *ring = PyMem_Malloc(capacity * sizeof *ring);
    if (!ring)
        return false;
    for (size_t index = queue->head; index != queue->tail; index++)
        ring[index & (capacity - 1)] = *get_entry(queue, index);
    PyMem_Free(queue->ring);
    queue->ring = ring;
    queue->capacity = capacity;
    return true;
}

/*
 * Completions can go uncounted: they failed, native code polled them, or the QP was reset. The
 * oldest of twice `depth` entries has certainly left the queue, which bounds the ring.
 */
__attribute__((cold, noinline)) static bool reserve_entry(struct work_queue *queue)
{
    while (queue->tail - queue->head == queue->capacity) {
        if (queue->capacity <= 2 * queue->depth)
            return grow_ring(queue);
        PyObject *work = get_entry(queue, queue->head++)->work;
        Py_DECREF(work);
    }
    return true;
}

/* Consecutive posts of one Work share an entry. */
static inline void retain_work(struct work_queue *queue, PyObject *work, struct vc_signals signals)
{
    struct posted_work *entry = get_entry(queue, queue->tail - 1);
    bool is_new = queue->head == queue->tail || entry->work != work;
    if (is_new)
        entry = get_entry(queue, queue->tail++);
    queue->signalled_count += signals.count;
    *entry = (struct posted_work){work, queue->signalled_count + signals.is_last_unsignalled};
    if (is_new)
        Py_INCREF(work);
}

/* The arguments are a Work and the address of its vc_work. Returns 0 or an error code. */
static PyObject *post_work(struct work_queue *queue, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_BadArgument(), NULL;
    struct vc_work *work = (struct vc_work *)PyLong_AsSsize_t(arguments[1]);
    if ((intptr_t)work == -1)
        return NULL;
    if (queue->tail - queue->head == queue->capacity && !reserve_entry(queue))
        return PyErr_NoMemory();
    int result = queue->key & 1 ? vc_post_recv(queue->qp, work) : vc_post_send(queue->qp, work);
    if (!result)
        retain_work(queue, arguments[0], work->signals);
    else if (result > 0 && work->posted_count)
        retain_work(queue, arguments[0], vc_count_signals(work, work->posted_count));
    return PyLong_FromLong(result);
}

static PyObject *attach_queue(struct work_queue *queue, PyObject *arguments)
{
    Py_ssize_t qp, poller, depth;
    int is_receive;
    if (!PyArg_ParseTuple(arguments, "nnnp", &qp, &poller, &depth, &is_receive))
        return NULL;
    queue->qp = (struct ibv_qp *)qp;
    queue->poller = (struct vc_poller *)poller;
    queue->depth = depth;
    queue->key = make_key(queue->qp->qp_num, is_receive);
    queue->next_in_bucket = buckets[queue->key % BUCKET_COUNT];
    buckets[queue->key % BUCKET_COUNT] = queue;
    Py_RETURN_NONE;
}

static void remove_from_bucket(struct work_queue *queue)
{
    if (!queue->qp)
        return;
    struct work_queue **link = &buckets[queue->key % BUCKET_COUNT];
    while (*link != queue)
        link = &(*link)->next_in_bucket;
    *link = queue->next_in_bucket;
    queue->qp = NULL;
}

static int clear_ring(struct work_queue *queue)
{
    while (queue->head != queue->tail) {
        PyObject *work = get_entry(queue, queue->head++)->work;
        Py_DECREF(work);
    }
    return 0;
}

static PyObject *detach_queue(struct work_queue *queue, PyObject *Py_UNUSED(ignored))
{
    remove_from_bucket(queue);
    Py_RETURN_NONE;
}

static PyObject *release_all_work(struct work_queue *queue, PyObject *Py_UNUSED(ignored))
{
    clear_ring(queue);
    Py_RETURN_NONE;
}

static int traverse_ring(struct work_queue *queue, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)queue));
    for (size_t index = queue->head; index != queue->tail; index++)
        Py_VISIT(get_entry(queue, index)->work);
    return 0;
}

static void free_queue(struct work_queue *queue)
{
    PyTypeObject *type = Py_TYPE((PyObject *)queue);
    PyObject_GC_UnTrack(queue);
    remove_from_bucket(queue);
    clear_ring(queue);
    PyMem_Free(queue->ring);
    PyObject_GC_Del(queue);
    Py_DECREF(type);
}

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

static PyMethodDef methods[] = {
    METHOD("post", post_work, METH_FASTCALL),
    METHOD("attach", attach_queue, METH_VARARGS),
    METHOD("detach", detach_queue, METH_NOARGS),
    METHOD("release_all_work", release_all_work, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, free_queue}, {Py_tp_traverse, traverse_ring},
    {Py_tp_clear, clear_ring},      {Py_tp_methods, methods},    {0},
};

static PyType_Spec spec = {
    .name = "verbs_cffi.verbs.datapath.WorkQueue",
    .basicsize = sizeof(struct work_queue),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = slots,
};

PyObject *vc_create_work_queue_type(void)
{
    return PyType_FromSpec(&spec);
}
