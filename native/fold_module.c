/* The types `Fold` and `Unfold` of shards._native. Each call keeps the GIL, so threads may share one. */
#include "module.h"

#include <time.h>

#include "fold.h"

static PyObject *as_bytes(Buffer b) { return PyBytes_FromStringAndSize((const char *)b.at, b.size); }

static PyObject *failure(Outcome outcome) {
    return outcome == NO_MEMORY ? PyErr_NoMemory() : refuse("its folded reply is damaged");
}

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    (__extension__(freefunc) PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

typedef struct {
    PyObject_HEAD Fold fold;
    bool closed, lost; /* `lost`: there was no memory for a read */
} Folder;

static void add(Folder *self, PyObject *read, int64_t time) {
    char *bytes;
    Py_ssize_t size;
    PyBytes_AsStringAndSize(read, &bytes, &size);
    if (self->closed || self->lost) return;
    self->lost = !fold_feed(&self->fold, (Bytes){(const u8 *)bytes, size}, time);
}

/* Tell whether this is an int that a record may have as a time. */
static bool get_time(PyObject *given, int64_t *time) {
    int overflow;
    if (!PyLong_CheckExact(given)) return false;
    *time = PyLong_AsLongLongAndOverflow(given, &overflow);
    return !overflow && *time > -(1ll << 62) && *time < 1ll << 62;
}

/* Read the clock of `time.monotonic_ns`, on a system where it is known which that is. */
static bool get_now(int64_t *time) {
#ifdef __linux__
    struct timespec now;
    if (clock_gettime(CLOCK_MONOTONIC, &now)) return false;
    *time = now.tv_sec * 1000000000ll + now.tv_nsec;
    return true;
#else
    return (void)time, false;
#endif
}

static PyObject *feed(PyObject *self, PyObject *const *arguments, Py_ssize_t count, PyObject *names) {
    PyObject *given[2] = {count > 0 ? arguments[0] : NULL, count > 1 ? arguments[1] : NULL};
    bool sound = count <= 2;
    for (Py_ssize_t n = 0; names && n < PyTuple_Size(names); n++) {
        PyObject *name = PyTuple_GetItem(names, n);
        int place = PyUnicode_CompareWithASCIIString(name, "t_ns") == 0;
        sound &= !given[place] && (place || PyUnicode_CompareWithASCIIString(name, "data") == 0);
        given[place] = arguments[count + n];
    }
    if (!sound || !given[0]) return PyErr_Format(PyExc_TypeError, "feed takes data and, if you wish, t_ns");
    int64_t time;
    bool is_now = !given[1] || given[1] == Py_None;
    if (!PyBytes_CheckExact(given[0]) || !(is_now ? get_now(&time) : get_time(given[1], &time)))
        return PyObject_CallMethod(self, "_feed_other", "OO", given[0], is_now ? Py_None : given[1]);
    add((Folder *)self, given[0], time);
    Py_RETURN_NONE;
}

static PyObject *feed_all(PyObject *self, PyObject *arguments) {
    PyObject *times, *reads;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &times, &PyList_Type, &reads)) return NULL;
    if (PyList_Size(times) != PyList_Size(reads)) return refuse("each read needs one time");
    for (Py_ssize_t n = 0; n < PyList_Size(reads); n++) {
        int64_t time;
        if (!PyBytes_CheckExact(PyList_GetItem(reads, n)) || !get_time(PyList_GetItem(times, n), &time))
            return refuse("a read is not bytes, or its time is not a number of nanoseconds below 2^62");
        add((Folder *)self, PyList_GetItem(reads, n), time);
    }
    Py_RETURN_NONE;
}

static PyObject *folded(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Folder *self = (Folder *)object;
    Fold *fold = &self->fold;
    Buffer ending = {0};
    self->lost = self->lost || !fold_ending(fold, &ending);
    PyObject *frames = self->lost ? PyErr_NoMemory() : PyBytes_FromStringAndSize(NULL, fold->frames.size + ending.size);
    if (frames && fold->frames.size) memcpy(PyBytes_AsString(frames), fold->frames.at, fold->frames.size);
    if (frames && ending.size) memcpy(PyBytes_AsString(frames) + fold->frames.size, ending.at, ending.size);
    free(ending.at);
    /* Making a tuple may run the collector, and so other threads: everything is read before that. */
    return frames ? Py_BuildValue("NNK", as_bytes(fold->reads), frames, (unsigned long long)fold->size) : NULL;
}

static PyObject *close_fold(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    fold_free(&((Folder *)self)->fold);
    ((Folder *)self)->closed = true;
    Py_RETURN_NONE;
}

static void free_fold(PyObject *self) {
    fold_free(&((Folder *)self)->fold);
    free_object(self);
}

typedef struct {
    PyObject_HEAD Unfold unfold;
    PyObject *frames; /* the bytes that it points into */
    bool clear;       /* the slots have their roles */
} Unfolder;

static PyObject *new_unfold(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(names)) {
    PyObject *frames;
    Unfolder *self = PyArg_ParseTuple(arguments, "S", &frames) ? (Unfolder *)PyType_GenericAlloc(type, 0) : NULL;
    if (!self) return NULL;
    self->frames = Py_NewRef(frames);
    self->unfold.frames = (Bytes){(const u8 *)PyBytes_AsString(frames), PyBytes_Size(frames)};
    return (PyObject *)self;
}

/* After a failure its pattern may be half made, so it gives no more frames. */
static PyObject *broken(Unfolder *self, Outcome outcome) {
    pattern_free(&self->unfold.pattern);
    self->unfold.at = self->unfold.frames.size;
    self->clear = false;
    return failure(outcome);
}

static PyObject *read_frames(PyObject *object, PyObject *least) {
    Unfolder *self = (Unfolder *)object;
    size_t size = PyLong_AsSize_t(least);
    if (PyErr_Occurred()) return NULL;
    Buffer out = {0};
    Outcome outcome = unfold_frames(&self->unfold, size, &out);
    PyObject *result = outcome ? broken(self, outcome) : as_bytes(out);
    free(out.at);
    self->clear = false;
    return result;
}

static PyObject *last_frame(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Unfolder *self = (Unfolder *)object;
    if (!settle(&self->unfold.pattern, self->unfold.frames)) return broken(self, NO_MEMORY);
    return as_bytes(self->unfold.pattern.frame);
}

static PyObject *stretches(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    Unfolder *self = (Unfolder *)object;
    const Pattern *pattern = &self->unfold.pattern;
    PyObject *found = PyList_New(0);
    Outcome outcome = found ? unfold_roles(&self->unfold, &self->clear) : NO_MEMORY;
    for (size_t n = 0, done = 0; !outcome && self->clear && n <= slot_count(pattern); n++) {
        const Slot *slot = n < slot_count(pattern) ? first_slot(pattern) + n : NULL;
        if (slot && slot->role == FIXED) continue;
        size_t stop = slot ? slot->start : pattern->frame.size;
        PyObject *stretch = as_bytes((Buffer){pattern->frame.at + done, .size = stop - done});
        if (!stretch || PyList_Append(found, stretch)) outcome = NO_MEMORY;
        Py_XDECREF(stretch);
        done = slot ? stop + slot->size : stop;
    }
    if (!outcome) return found;
    Py_XDECREF(found);
    return broken(self, outcome);
}

static PyObject *take_run(PyObject *object, PyObject *arguments) {
    Unfolder *self = (Unfolder *)object;
    Py_buffer times, ends;
    Py_ssize_t slot, fixed_size, spare, position;
    const char *fixed;
    if (!PyArg_ParseTuple(arguments, "ny#nny*y*", &slot, &fixed, &fixed_size, &spare, &position, &times, &ends))
        return NULL;
    Run run = {slot, {(const u8 *)fixed, fixed_size}, spare, times.buf, ends.buf, times.len / 8, .position = position};
    PyObject *result;
    if (!self->clear || times.len != ends.len || ((uintptr_t)times.buf | (uintptr_t)ends.buf) % 8) {
        result = refuse("a run needs stretches, and the times and ends of the reads");
    } else {
        Outcome outcome = unfold_run(&self->unfold, &run);
        result = outcome ? broken(self, outcome)
                         : Py_BuildValue("s#NNK", run.text.at ? (char *)run.text.at : "", (Py_ssize_t)run.text.size,
                                         as_bytes(run.times), as_bytes(run.sizes), (unsigned long long)run.position);
    }
    self->clear = false;
    free(run.text.at), free(run.times.at), free(run.sizes.at);
    PyBuffer_Release(&times), PyBuffer_Release(&ends);
    return result;
}

static void free_unfold(PyObject *self) {
    pattern_free(&((Unfolder *)self)->unfold.pattern);
    Py_XDECREF(((Unfolder *)self)->frames);
    free_object(self);
}

PyObject *times_and_ends(PyObject *Py_UNUSED(module), PyObject *reads) {
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(reads, &bytes, &size)) return NULL;
    Buffer times = {0}, ends = {0};
    Outcome outcome = unfold_reads((Bytes){(const u8 *)bytes, size}, &times, &ends);
    PyObject *result = outcome ? failure(outcome) : Py_BuildValue("NN", as_bytes(times), as_bytes(ends));
    free(times.at), free(ends.at);
    return result;
}

static PyMethodDef fold_methods[] = {
    {"feed", (PyCFunction)(void (*)(void))feed, METH_FASTCALL | METH_KEYWORDS,
     "feed($self, data, t_ns=None)\n--\n\nRecord raw bytes of the reply, cut anywhere."},
    {"_feed_all", feed_all, METH_VARARGS, NULL},
    {"_folded", folded, METH_NOARGS, NULL},
    {"_close", close_fold, METH_NOARGS, NULL},
    {0},
};

static PyMethodDef unfold_methods[] = {
    {"read", read_frames, METH_O, NULL},
    {"last", last_frame, METH_NOARGS, NULL},
    {"stretches", stretches, METH_NOARGS, NULL},
    {"run", take_run, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot fold_slots[] = {
    {Py_tp_methods, fold_methods},
    {Py_tp_new, FUNCTION(PyType_GenericNew)},
    {Py_tp_dealloc, FUNCTION(free_fold)},
    {0},
};

static PyType_Slot unfold_slots[] = {
    {Py_tp_methods, unfold_methods},
    {Py_tp_new, FUNCTION(new_unfold)},
    {Py_tp_dealloc, FUNCTION(free_unfold)},
    {0},
};

static PyType_Spec types[] = {
    {"shards._native.Fold", sizeof(Folder), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, fold_slots},
    {"shards._native.Unfold", sizeof(Unfolder), 0, Py_TPFLAGS_DEFAULT, unfold_slots},
};

int add_fold_types(PyObject *module) {
    int status = 0;
    for (size_t n = 0; !status && n < sizeof types / sizeof *types; n++) {
        PyObject *type = PyType_FromSpec(types + n);
        status = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
        Py_XDECREF(type);
    }
    return status;
}
