/* For a compiler that has no OpenMP: the process's libgomp if it can load one, and else threads of our own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include "openmp.h"
#include "support.h"

#ifndef LIBGOMP
#define LIBGOMP "libgomp.so.1"
#endif

typedef struct { pthread_t thread; void (*work)(void*); void* data; int number, started; } Member;

static __typeof__(GOMP_parallel)* parallel;
static int (*thread_number)(void), (*most_threads)(void), (*pause_all)(int);
static __thread int number;

__attribute__((constructor)) static void find_libgomp(void) {
  void* library = dlopen(LIBGOMP, RTLD_NOW);
  if (!library) return;
  parallel = dlsym(library, "GOMP_parallel");
  thread_number = dlsym(library, "omp_get_thread_num");
  most_threads = dlsym(library, "omp_get_max_threads");
  pause_all = dlsym(library, "omp_pause_resource_all");
}

static void* serve(void* data) {
  Member* member = data;
  number = member->number;
  member->work(member->data);
  return NULL;
}

/* The caller sees to the share of a thread that could not start. */
HIDDEN void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags) {
  if (parallel) return parallel(work, data, threads, flags);
  Member team[threads];
  for (unsigned i = 1; i < threads; i++) {
    team[i] = (Member){.work = work, .data = data, .number = i};
    team[i].started = !pthread_create(&team[i].thread, NULL, serve, &team[i]);
  }
  work(data);
  for (unsigned i = 1; i < threads; i++)
    if (team[i].started) pthread_join(team[i].thread, NULL);
}

HIDDEN int omp_get_thread_num(void) { return parallel ? thread_number() : number; }

HIDDEN int omp_get_max_threads(void) {
  if (parallel) return most_threads();
  const char* asked = getenv("OMP_NUM_THREADS");
  cpu_set_t cores;
  return asked && atoi(asked) > 0 ? atoi(asked) : sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
}

HIDDEN int omp_pause_resource_all(int kind) { return pause_all ? pause_all(kind) : 0; }
