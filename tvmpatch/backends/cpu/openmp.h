/* The little of GNU OpenMP that is used, for compilers with and without it: see threads.c. */
#pragma once

enum { PAUSE_SOFT = 1 };

void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num(void);
int omp_get_max_threads(void);
__attribute__((weak)) int omp_pause_resource_all(int kind); /* older runtimes lack it */
