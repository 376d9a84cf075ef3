/* The libc declarations that shim/libc.py uses. */
// clang-format off
enum { MFD_CLOEXEC, MFD_HUGETLB, ... };

int memfd_create(const char *name, unsigned flags);
