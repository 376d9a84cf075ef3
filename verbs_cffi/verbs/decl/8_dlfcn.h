/* The dynamic loader, for the GPU vendors' libraries. */
// clang-format off
enum { RTLD_NOW, ... };

void *dlopen(const char *name, int flags);
void *dlsym(void *handle, const char *name);
char *dlerror(void);
