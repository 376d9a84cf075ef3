/* Global progress state, defined here so that link.c does not depend on progress.c. */
#include "engine.h"

struct progress progress;
__thread unsigned empty_poll_count;
