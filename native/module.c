/* shards._native: the module, and the functions of the kernel. */
#include "module.h"

#include <unistd.h>

#include "count.h"
#include "merge.h"

static const char KERNEL[] = "shards._native.Kernel";

typedef struct {
    Model model;
    Py_buffer stored;
    void *memory;
    pid_t user; /* the process in which a call is using the memory, or 0 */
} Kernel;

static Bytes bytes_of(Py_buffer view) { return (Bytes){view.buf, view.len}; }

static void close_kernel(Kernel *kernel) {
    PyBuffer_Release(&kernel->stored);
    free(kernel->memory);
    free(kernel);
}

static void close_capsule(PyObject *capsule) { close_kernel(PyCapsule_GetPointer(capsule, KERNEL)); }

static PyObject *open_kernel(PyObject *Py_UNUSED(module), PyObject *stored) {
    Kernel *kernel = calloc(1, sizeof *kernel);
    PyObject *capsule = NULL;
    if (!kernel) return PyErr_NoMemory();
    if (PyObject_GetBuffer(stored, &kernel->stored, PyBUF_SIMPLE) == 0) {
        if (!model_open(&kernel->model, bytes_of(kernel->stored)))
            refuse("the compiled tables are damaged");
        else if (!(kernel->memory = calloc(1, sizeof(Memory) + 64)))
            PyErr_NoMemory();
        else
            capsule = PyCapsule_New(kernel, KERNEL, close_capsule);
    }
    if (!capsule) close_kernel(kernel);
    return capsule;
}

/* Leaves each text's count in its `size`. */
static bool count_all(Kernel *kernel, Bytes *texts, Py_ssize_t count, bool special, bool vectors, Buffer *prints) {
    Memory *memory = (Memory *)(((uintptr_t)kernel->memory + 63) / 64 * 64); /* aligned with the cache's lines */
    pid_t self = getpid();
    if (kernel->user == self) return refuse("a kernel counts for one thread at a time");
    if (kernel->user) memset(memory, 0, sizeof *memory); /* a fork may have caught an entry half written */
    kernel->user = self;
    int64_t tokens = 0;
    PyThreadState *thread = PyEval_SaveThread();
    for (Py_ssize_t n = 0; n < count && tokens >= 0; n++)
        texts[n].size = tokens = count_tokens(&kernel->model, memory, texts[n], special, vectors, prints);
    PyEval_RestoreThread(thread);
    kernel->user = 0;
    return tokens >= 0 || PyErr_NoMemory();
}

static PyObject *count(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule, *given, *held, *counts = NULL;
    int special, vectors, with_prints;
    Buffer prints = {0};
    if (!PyArg_ParseTuple(arguments, "OOppp", &capsule, &given, &special, &vectors, &with_prints)) return NULL;
    Kernel *kernel = PyCapsule_GetPointer(capsule, KERNEL);
    if (!kernel || !(held = PySequence_Tuple(given))) return NULL;
    Py_ssize_t total = PyTuple_Size(held), n = 0, size;
    Bytes *texts = calloc(total + 1, sizeof *texts);
    if (!texts) PyErr_NoMemory();
    for (; texts && n < total && (texts[n].at = (const u8 *)PyUnicode_AsUTF8AndSize(PyTuple_GetItem(held, n), &size));
         n++)
        texts[n].size = size;
    if (texts && n == total && count_all(kernel, texts, total, special, vectors, with_prints ? &prints : NULL))
        counts = PyList_New(total);
    size_t done = 0;
    for (n = 0; counts && n < total; n++) {
        size = texts[n].size * sizeof(u32);
        PyObject *tokens = !with_prints ? PyLong_FromSize_t(texts[n].size)
                           : done + size > prints.size
                               ? refuse("the compiled tables are damaged")
                               : PyBytes_FromStringAndSize(size ? (char *)prints.at + done : NULL, size);
        done += size;
        if (!tokens || PyList_SetItem(counts, n, tokens)) Py_CLEAR(counts);
    }
    free(texts), free(prints.at);
    Py_DECREF(held);
    return counts;
}

static PyObject *chain(PyObject *Py_UNUSED(module), PyObject *arguments) {
    enum { STEP = 16 };
    const char *prints;
    Py_ssize_t size;
    unsigned long long tokens, hash;
    if (!PyArg_ParseTuple(arguments, "y#KK", &prints, &size, &tokens, &hash)) return NULL;
    size_t place = tokens % STEP, count = size / sizeof(u32);
    PyObject *marks = PyBytes_FromStringAndSize(NULL, (place + count) / STEP * sizeof hash);
    if (!marks) return NULL;
    char *out = PyBytes_AsString(marks);
    u64 keys[STEP] = {0x9E3779B97F4A7C15ull};
    for (size_t n = 1; n < STEP; n++) keys[n] = keys[n - 1] * keys[0];
    for (size_t left = count; left; place = 0) {
        size_t taken = left < STEP - place ? left : STEP - place;
        for (size_t n = 0; n < taken; n++, prints += sizeof(u32)) {
            u32 print;
            memcpy(&print, prints, sizeof print);
            hash += (print + 1ull) * keys[place + n];
        }
        left -= taken;
        if (place + taken < STEP) break;
        hash = (hash ^ hash >> 32) * 0xC2B2AE3D27D4EB4Full;
        out = (char *)memcpy(out, &hash, sizeof hash) + sizeof hash;
    }
    return Py_BuildValue("KKN", tokens + count, hash, marks);
}

static PyObject *table(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer entries;
    int words;
    if (!PyArg_ParseTuple(arguments, "y*p", &entries, &words)) return NULL;
    size_t width = 1 + words, count = entries.len / 8 / width;
    PyObject *out = PyBytes_FromStringAndSize(NULL, table_bytes(count, width));
    if (out && !table_build(entries.buf, count, width, (u8 *)PyBytes_AsString(out))) {
        Py_DECREF(out);
        out = refuse("its entries cannot be hashed apart");
    }
    PyBuffer_Release(&entries);
    return out;
}

static PyObject *last_merges(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer stored, made, symbols, sizes;
    if (!PyArg_ParseTuple(arguments, "y*y*w*y*", &stored, &made, &symbols, &sizes)) return NULL;
    Table merges;
    size_t count = sizes.len / 4, at = 0;
    bool sound = table_open(&merges, bytes_of(stored), 1) && made.len == NONE * 4;
    PyObject *out = sound ? PyBytes_FromStringAndSize(NULL, count * sizeof(Merge)) : refuse("the merges are damaged");
    for (size_t n = 0; out && n < count; n++) {
        size_t size = ((const u32 *)sizes.buf)[n];
        Merge last = {NONE, NONE, NONE};
        ptrdiff_t left = (at += size) * 4 > (size_t)symbols.len
                             ? -1
                             : merge_long(&merges, made.buf, (u32 *)symbols.buf + at - size, size, &last);
        last.rank = left == 1 ? last.rank : NONE;
        memcpy(PyBytes_AsString(out) + n * sizeof last, &last, sizeof last);
        if (left < 0) Py_DECREF(out), out = PyErr_NoMemory();
    }
    PyBuffer_Release(&stored), PyBuffer_Release(&made), PyBuffer_Release(&symbols), PyBuffer_Release(&sizes);
    return out;
}

static PyObject *bridge_bit(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned left, right;
    return PyArg_ParseTuple(arguments, "II", &left, &right) ? PyLong_FromUnsignedLong(bridge(left, right)) : NULL;
}

static PyMethodDef functions[] = {
    {"open", open_kernel, METH_O, NULL},
    {"count", count, METH_VARARGS, NULL},
    {"chain", chain, METH_VARARGS, NULL},
    {"table", table, METH_VARARGS, NULL},
    {"last_merges", last_merges, METH_VARARGS, NULL},
    {"bridge", bridge_bit, METH_VARARGS, NULL},
    {"times_and_ends", times_and_ends, METH_O, NULL},
    {0},
};

static PyModuleDef_Slot steps[] = {{Py_mod_exec, FUNCTION(add_fold_types)}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "shards._native", .m_methods = functions,
                                 .m_slots = steps};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
