/* Threads for TVM's CPU code.
 *
 * TVM's own pool takes half the cores, changes the caller's affinity and hangs after fork.
 * OpenMP does none of that, and shares its threads with PyTorch. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

#include "openmp.h"
#include "support.h"

typedef struct { void* barrier; int32_t tasks; } Group;
typedef int (*Task)(int task, Group* group, void* data);

enum { TASKS_PER_THREAD = 8, BRIEF = 100 /* microseconds */, FORKED_WITHOUT_EXEC = 0x40 };

__thread int tvmpatch_threads;
static int forked;

/* Defined in a candidate for an RPC server, which forks for each session but runs no kernel itself. */
extern HIDDEN const char tvmpatch_served __attribute__((weak));

static void note_fork(void) { forked = 1; }

/* End the threads that a kernel started, or any other user of OpenMP in the child would wait for them. */
static void before_fork(void) {
  if (!forked && omp_pause_resource_all) omp_pause_resource_all(PAUSE_SOFT);
}

/* OpenMP would wait for ever for threads that a forked child does not have. The fork may have come before this
 * library was loaded, and then only the kernel knows. */
__attribute__((constructor)) static void watch_forks(void) {
  char line[512];
  unsigned flags = 0;
  FILE* stat = fopen("/proc/self/stat", "re");
  if (stat) {
    if (fgets(line, sizeof line, stat) && strrchr(line, ')'))
      sscanf(strrchr(line, ')'), ") %*c %*d %*d %*d %*d %*d %u", &flags);
    fclose(stat);
  }
  forked = flags & FORKED_WITHOUT_EXEC && !&tvmpatch_served;
  pthread_atfork(before_fork, NULL, note_fork);
}

/* How many threads the running call has. */
HIDDEN int64_t tvmpatch_team(void) { return forked ? 1 : tvmpatch_threads ? tvmpatch_threads : omp_get_max_threads(); }

/* Whether a result should bypass the cache. Not if its pages are fresh, since the system clears them through the cache:
 * a write to one tells, and the kernel then overwrites it. */
HIDDEN int tvmpatch_streams(volatile char* result, int64_t bytes, int64_t least) {
  struct rusage before, after;
  if (bytes <= least || (uintptr_t)result % 64 || getrusage(RUSAGE_THREAD, &before)) return 0;
  result[bytes / 2] = 0;
  return !getrusage(RUSAGE_THREAD, &after) && after.ru_minflt + after.ru_majflt == before.ru_minflt + before.ru_majflt;
}

/* Streaming stores are not ordered with the others. */
static int fenced(int status) {
#ifdef __x86_64__
  __builtin_ia32_sfence();
#endif
  return status;
}

typedef struct { _Alignas(64) int taken; } Share;
typedef struct { Task run; void* data; Group group; Share* shares; int threads, status; } Job;

/* Runs what is left of `count` shares, from `first` on. */
static void take(Job* job, int first, int count) {
  for (int i = 0; i < count; i++) {
    int share = (first + i) % job->threads, task, *taken = &job->shares[share].taken;
    while (__atomic_load_n(taken, __ATOMIC_RELAXED) < TASKS_PER_THREAD &&
           (task = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < TASKS_PER_THREAD)
      if (fenced(job->run(share * TASKS_PER_THREAD + task, &job->group, job->data)))
        __atomic_store_n(&job->status, -1, __ATOMIC_RELAXED);
  }
}

static int64_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Each thread starts on its own share, which its cache may still hold from the last call, and then helps the others.
 * Not after a brief one: moving a task's memory between cores would cost more than waiting for it. */
static void work(void* data) {
  Job* job = data;
  int64_t start = microseconds();
  take(job, omp_get_thread_num(), 1);
  if (microseconds() - start > BRIEF) take(job, omp_get_thread_num() + 1, job->threads - 1);
}

static int launch(Task run, void* data, int unused) {
  (void)unused;
  int threads = tvmpatch_team();
  if (threads == 1) return fenced(run(0, &(Group){NULL, 1}, data));
  Share shares[threads];
  memset(shares, 0, sizeof shares);
  Job job = {run, data, {NULL, threads * TASKS_PER_THREAD}, shares, threads, 0};
  GOMP_parallel(work, &job, threads, 0);
  take(&job, 0, threads); /* the team may have been smaller than was asked */
  return job.status;
}

/* Generated code calls through this pointer. */
HIDDEN void* __TVMBackendParallelLaunch = (void*)launch;
