"""What the runtime uses of Linux's C library."""

from torchkiln.native.host_runtime.language import External

calloc = External("calloc")
free = External("free")
posix_memalign = External("posix_memalign", returns_int=True)
madvise = External("madvise", returns_int=True)
memmove = External("memmove")
memset = External("memset")

pthread_create = External("pthread_create", returns_int=True)
pthread_join = External("pthread_join", returns_int=True)
pthread_mutex_lock = External("pthread_mutex_lock", returns_int=True)
pthread_mutex_unlock = External("pthread_mutex_unlock", returns_int=True)
pthread_sigmask = External("pthread_sigmask", returns_int=True)
sched_yield = External("sched_yield", returns_int=True)

clock_gettime = External("clock_gettime", returns_int=True)
getauxval = External("getauxval")
getpid = External("getpid", returns_int=True)
syscall = External("syscall", fixed_parameters=1)

dladdr = External("dladdr", returns_int=True)
fclose = External("fclose", returns_int=True)
fopen = External("fopen")
fread = External("fread")
fscanf = External("fscanf", returns_int=True, fixed_parameters=2)
realpath = External("realpath")
snprintf = External("snprintf", returns_int=True, fixed_parameters=3)
strrchr = External("strrchr")

CLOCK_MONOTONIC = 1
FUTEX_WAIT_PRIVATE, FUTEX_WAKE_PRIVATE = 128, 129
MADV_HUGEPAGE = 14
PATH_MAX = 4096
SIG_SETMASK = 2
SET_BYTES = 128  # Of a set of signals or of CPUs.
