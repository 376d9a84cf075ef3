/* Initialization, when the library is loaded and after a fork. */
#include "model.h"

#include <sys/random.h>

const char *state_directory;
bool is_tracing;
struct process self;

/* Also runs in the child of a fork, which inherits no objects and no thread. */
static void reset_process(void)
{
    self = (struct process){getpid(), .token_address = (uintptr_t)&self.token};
    if (getrandom(&self.token, sizeof self.token, 0) != sizeof self.token)
        abort();
    process_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    reset_progress();
}

bool is_enabled(const char *name)
{
    return getenv(name) && strcmp(getenv(name), "0");
}

__attribute__((constructor)) static void load_mock(void)
{
    const char *directory = getenv("MOCK_UVERBS_DIRECTORY");
    if (!directory) {
        fputs("mock: inactive, because MOCK_UVERBS_DIRECTORY is not set\n", stderr);
        return;
    }
    state_directory = strdup(directory);
    is_tracing = is_enabled("MOCK_UVERBS_TRACE");
    configure_model();
    reset_process();
    pthread_atfork(NULL, NULL, reset_process);
    map_shared_state();
    setenv("SYSFS_PATH", state_directory, 1);
}
