/* The error log and the trace. */
#include "model.h"

#include <limits.h>
#include <stdarg.h>

void append_log(const char *file_name, const char *format, ...)
{
    char text[256], path[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!strcmp(file_name, "errors"))
        fprintf(stderr, "mock %s[%d]: %s\n", device_name, getpid(), text);
    snprintf(path, sizeof path, "%s/%s", state_directory, file_name);
    FILE *file = fopen(path, "ae");
    if (!file) /* a lost entry would let a test pass */
        abort();
    fprintf(file, "[%d] %s\n", getpid(), text);
    fclose(file);
}
