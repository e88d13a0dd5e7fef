// `parallel_for`, on the framework's OpenMP threads if it lends them, and otherwise on a pool of our own.
//
// An OpenMP runtime's idle threads spin for milliseconds after each of the framework's ops. A second pool
// would have to compete with them for the cores, so the work goes to those very threads.

typedef void Body(const void *context, int64_t begin, int64_t end);

typedef struct {
    Body *body;
    const void *context;
    int64_t count, grain, shares;
    fenv_t float_mode;
    _Atomic int64_t next;
} Job;

// Claims shrink as the job runs out: long ones stream well, and short ones let the threads finish together.
static void work_on(Job *job) {
    int64_t begin = atomic_load(&job->next);
    while (begin < job->count) {
        int64_t end = least(job->count, begin + most(job->grain, (job->count - begin) / job->shares));
        if (atomic_compare_exchange_weak(&job->next, &begin, end)) {
            job->body(job->context, begin, end);
            begin = atomic_load(&job->next);
        }
    }
}

// A caller that flushes subnormals must get the same bits whichever thread does the work.
static void help_with(void *job) {
    fenv_t own_mode;
    fegetenv(&own_mode);
    fesetenv(&((Job *)job)->float_mode);
    work_on(job);
    fesetenv(&own_mode);
}

// Long enough to bridge the steps of one op (tens of microseconds), and too short to disturb the next op.
enum { SPINS = 1000 };

typedef struct {
    pthread_mutex_t turn;  // held by the caller whose job is running
    pthread_mutex_t lock;  // guards the rest
    pthread_cond_t job_posted, job_done;
    Job *job;
    int workers;
    _Atomic int seats, busy;  // workers that may still join the job, and that are in it
} Pool;

#define EMPTY_POOL                                                          \
    {.turn = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER, \
     .job_posted = PTHREAD_COND_INITIALIZER, .job_done = PTHREAD_COND_INITIALIZER}

static Pool pool = EMPTY_POOL;
static bool forked;

// No thread survives a fork. Our pool starts again, but GNU OpenMP would wait for its threads for ever.
static void after_fork(void) {
    pool = (Pool)EMPTY_POOL;
    forked = true;
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

static void *worker(void *unused) {
    for (;;) {
        for (int i = 0; i < SPINS && !pool.seats; i++) relax();
        pthread_mutex_lock(&pool.lock);
        while (!pool.seats) pthread_cond_wait(&pool.job_posted, &pool.lock);
        pool.seats--;
        pool.busy++;
        Job *job = pool.job;
        pthread_mutex_unlock(&pool.lock);

        help_with(job);

        pthread_mutex_lock(&pool.lock);
        pool.seats = 0;
        if (!--pool.busy) pthread_cond_signal(&pool.job_done);
        pthread_mutex_unlock(&pool.lock);
    }
    return unused;
}

// If the system refuses a thread, the others do its share.
static void start_workers(int count) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // signals belong to the application's threads
    for (pthread_t thread; pool.workers < count && !pthread_create(&thread, NULL, worker, NULL); pool.workers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// The caller works too, and never waits for a worker that has not yet woken.
static void run_on_pool(Job *job, int helpers) {
    pthread_mutex_lock(&pool.turn);
    if (pool.workers < helpers) start_workers(helpers);
    pthread_mutex_lock(&pool.lock);
    pool.job = job;
    pool.seats = helpers;
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(&pool.job_posted);

    work_on(job);

    for (int i = 0; i < SPINS && pool.busy; i++) relax();
    pthread_mutex_lock(&pool.lock);
    pool.seats = 0;
    while (pool.busy) pthread_cond_wait(&pool.job_done, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_mutex_unlock(&pool.turn);
}

// Fewer values than this are not worth handing to another thread.
enum { LEAST_SHARE = 1 << 14 };

// Calls `body` on ranges that cover [0, count) once. `cost` is roughly the values that one item touches.
static void parallel_for(const Team *team, int64_t count, int64_t cost, Body *body, const void *context) {
    int64_t grain = divide_up(LEAST_SHARE, most(cost, 1)), threads = least(team->threads, count / grain);
    if (threads < 2) {
        if (count) body(context, 0, count);
        return;
    }
    Job job = {.body = body, .context = context, .count = count, .grain = grain, .shares = 2 * threads};
    fegetenv(&job.float_mode);
    if (team->gomp_parallel && !forked) {
        // Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
        ((void (*)(void (*)(void *), void *, unsigned, unsigned))team->gomp_parallel)(help_with, &job, team->threads, 0);
    } else {
        run_on_pool(&job, threads - 1);
    }
}
