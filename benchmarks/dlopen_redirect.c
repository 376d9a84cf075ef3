/*
 * `ibverbs` resolves symbols through dlopen("libibverbs.so.1"), which bypasses LD_PRELOAD.
 * Return the global symbol scope instead, in which the preloaded device has precedence.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

void *dlopen(const char *name, int flags)
{
    void *(*real_dlopen)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    if (!name || strcmp(name, "libibverbs.so.1"))
        return real_dlopen(name, flags);
    return real_dlopen(name, flags | RTLD_GLOBAL) ? real_dlopen(NULL, flags) : NULL;
}
