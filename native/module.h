/* What the files share that face Python. They keep to its stable ABI. shards/_native.pyi says what each call takes. */
#ifndef MODULE_H
#define MODULE_H

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>

/* Python's slots hold functions as `void *`, which POSIX allows and ISO C does not. */
#define FUNCTION(name) (__extension__(void *) name)

static inline PyObject *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

PyObject *times_and_ends(PyObject *module, PyObject *reads);
int add_fold_types(PyObject *module);

#endif
