/* A preloaded library that exposes the spinlocks and doorbell registers that libmlx5 uses. */
#include <dlfcn.h>
#include <infiniband/mlx5dv.h>

enum { MAX_LOCKS = 1024 };

static __thread uintptr_t acquired_locks[MAX_LOCKS];
static __thread int acquired_count;

int pthread_spin_lock(pthread_spinlock_t *lock)
{
    if (acquired_count < MAX_LOCKS)
        acquired_locks[acquired_count++] = (uintptr_t)lock;
    int (*lock_function)(pthread_spinlock_t *) = dlsym(RTLD_NEXT, "pthread_spin_lock");
    return lock_function(lock);
}

/* Removes and returns the address of a lock that this thread acquired; 0 if there is none. */
uintptr_t pop_acquired_lock(void)
{
    return acquired_count ? acquired_locks[--acquired_count] : 0;
}

uintptr_t get_doorbell_register(struct ibv_qp *qp)
{
    struct mlx5dv_qp layout = {0};
    struct mlx5dv_obj object = {.qp = {.in = qp, .out = &layout}};
    return mlx5dv_init_obj(&object, MLX5DV_OBJ_QP) ? 0 : (uintptr_t)layout.bf.reg;
}

/* The call with which the timed loops poll. */
int poll_basic_cq(struct ibv_cq *cq)
{
    struct ibv_wc completion;
    return ibv_poll_cq(cq, 1, &completion);
}
