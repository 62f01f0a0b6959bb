// What a library promises its caller. `test_library.py` has the models, and names the checks.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net.h"
#include "other.h"

#define REQUIRE(holds) ((holds) ? (void)0 : (printf("line %d: %s\n", __LINE__, #holds), exit(1)))
#define OK(call) says(call, NULL, __LINE__)
#define SAYS(call, text) says(call, text, __LINE__)

static void says(const char *error, const char *text, int line) {
    if (text ? !error || !strstr(error, text) : error != NULL)
        printf("line %d: %s\n", line, error ? error : "no error"), exit(1);
}

// The library allocates through these, so they can count and fail.
static _Thread_local long allocations, allocated_bytes, failing = -1;

int posix_memalign(void **place, size_t alignment, size_t bytes) {
    allocated_bytes += bytes;
    if (allocations++ == failing) return ENOMEM;
    return (*place = memalign(alignment, bytes)) ? 0 : ENOMEM;
}

void *calloc(size_t count, size_t each) {
    if (allocations++ == failing) return NULL;
    void *memory = memalign(16, count * each);
    return memory ? memset(memory, 0, count * each) : NULL;
}

enum { ROWS = 5, WIDTH = 64, IMAGE = 32 * 16 * 16 };

typedef struct {
    int64_t ids[ROWS], turns;
    float image[IMAGE];
    kiln_tensor in[3], out[4];
} Call;

static void prepare(Call *call, int turns) {
    for (int i = 0; i < ROWS; i++) call->ids[i] = 3 * i;
    for (int i = 0; i < IMAGE; i++) call->image[i] = i % 17 / 8.0f - 1;
    call->turns = turns;
    call->in[0] = (kiln_tensor){call->ids, KILN_I64, 1, {ROWS}};
    call->in[1] = (kiln_tensor){call->image, KILN_F32, 4, {1, 32, 16, 16}};
    call->in[2] = (kiln_tensor){&call->turns, KILN_I64, 0, {0}};
}

static uint64_t hash(const Call *call) {
    size_t bytes[] = {call->out[0].shape[0] * WIDTH * 4, call->out[1].shape[0] * 8, IMAGE * 4};
    uint64_t total = 0;
    for (int i = 0; i < 3; i++)
        for (size_t at = 0; at < bytes[i]; at++) total = total * 31 + ((char *)call->out[i].data)[at];
    return total;
}

static uint64_t result(net *model, int turns) {
    Call call;
    prepare(&call, turns);
    OK(net_main(model, call.in, call.out));
    return hash(&call);
}

static void bad_calls(net *model) {
    uint64_t expected = result(model, 3);
    Call call;
#define REFUSES(change, text) \
    prepare(&call, 3), change, SAYS(net_main(model, call.in, call.out), text), REQUIRE(result(model, 3) == expected)
    REFUSES(call.in[0].dtype = KILN_I32, "input 'ids' has the wrong dtype; expected KILN_I64.");
    REFUSES(call.in[1].rank = 99, "input 'image' has the wrong shape; expected [1, 32, 16, 16].");
    REFUSES(call.in[1].shape[3] = 15, "input 'image' has the wrong shape");
    REFUSES(call.in[0].shape[0] = -1, "input 'ids' has the wrong shape; expected [rows].");
    REFUSES(call.in[0].shape[0] = INT64_MAX, "axis 0 of input 'ids' must be from 1 to 64 long.");
    REFUSES(call.in[1].data = NULL, "the data of input 'image' is a null pointer.");
    REFUSES(call.ids[2] = 20, "out of range");
    // It is too short for the size that it claims, and must not be copied.
    char *short_ids = malloc(16);
    REFUSES((call.in[0].data = short_ids + 8, call.in[0].shape[0] = 65), "from 1 to 64");
    free(short_ids);
    SAYS(net_main(NULL, call.in, call.out), "the model is a null pointer");
    SAYS(net_main(model, NULL, call.out), "the inputs are a null pointer");
    SAYS(net_main(model, call.in, NULL), "the outputs are a null pointer");
    SAYS(net_open(NULL, 0), "null pointer");
    net *none = model;
    SAYS(net_open(&none, -1), "negative");
    REQUIRE(!none);
    net_close(NULL);
}

static void any_alignment(net *model) {
    Call call;
    prepare(&call, 3);
    char *image = malloc(sizeof call.image + 4), *ids = malloc(sizeof call.ids + 8);
    call.in[0].data = memcpy(ids + 8, call.ids, sizeof call.ids);
    call.in[1].data = memcpy(image + 4, call.image, sizeof call.image);
    OK(net_main(model, call.in, call.out));
    // The last output is an input itself, and must outlive that.
    memset(image, 0, sizeof call.image + 4), free(image), free(ids);
    REQUIRE(!memcmp(call.out[3].data, call.image, sizeof call.image));
    uint64_t found = hash(&call);
    REQUIRE(found == result(model, 3));
}

static void outputs_as_inputs(net *model) {
    Call call, copied;
    prepare(&call, 3), prepare(&copied, 3);
    OK(net_main(model, call.in, call.out));
    for (int i = 0; i < 3; i++) {
        memcpy(copied.image, call.out[2].data, sizeof copied.image);
        call.in[1] = call.out[2];
        OK(net_main(model, call.in, call.out));
    }
    uint64_t found = hash(&call);
    OK(net_main(model, copied.in, copied.out));
    REQUIRE(found == hash(&copied));
}

static const char *log_row(net *model, float *row, int64_t position, float *total) {
    kiln_tensor in[] = {{row, KILN_F32, 1, {2}}, {&position, KILN_I64, 1, {1}}}, out;
    const char *error = net_log(model, in, &out);
    if (!error) *total = *(float *)out.data;
    return error;
}

static void state(net *model) {
    net *second;
    OK(net_open(&second, 1));
    float row[] = {1, 2}, total;
    OK(log_row(model, row, 0, &total));
    REQUIRE(total == 3 + 11 && row[0] == 2 && row[1] == 4);
    OK(log_row(model, row, 1, &total));
    REQUIRE(total == 9 + 12);
    OK(log_row(second, row, 1, &total));
    REQUIRE(total == 12 + 11);
    // A wrong shape is found before anything is written, and a wrong index is not.
    int64_t both[] = {0, 0};
    kiln_tensor in[] = {{row, KILN_F32, 1, {3}}, {both, KILN_I64, 1, {1}}}, out;
    SAYS(net_log(model, in, &out), "wrong shape");
    in[0] = (kiln_tensor){both, KILN_F32, 1, {2}};
    SAYS(net_log(model, in, &out), "changes input 'row', which shares memory");
    OK(log_row(model, row, 2, &total));
    REQUIRE(total == 33 + 13);
    SAYS(log_row(model, row, 3, &total), "out of");
    REQUIRE(row[0] == 16);
    SAYS(log_row(model, row, 0, &total), "Call net_reset first");
    OK(net_reset(model));
    OK(log_row(model, row, 0, &total));
    REQUIRE(total == 48 + 11);
    net_close(second);
}

static void allocating(net *model) {
    result(model, 3);
    long before = allocations;
    for (int i = 0; i < 3; i++) result(model, 3);
    REQUIRE(allocations == before);
    result(model, 40);
    REQUIRE(allocations == before);
    // The second handle has no weights of its own to read or to prepare.
    net *second;
    allocated_bytes = 0;
    OK(net_open(&second, 1));
    REQUIRE(allocated_bytes < (2 << 20) + 16384);
    net_close(second);
}

static void without_memory(net *model) {
    uint64_t expected = result(model, 1);
    for (long n = 0;; n++) {
        net *own;
        other *fresh;
        Call call;
        prepare(&call, 1);
        allocations = 0, failing = n;
        const char *error = other_open(&fresh, 1);
        if (error) SAYS(error, "not enough memory"), REQUIRE(!fresh);
        if ((error = net_open(&own, 1))) SAYS(error, "not enough memory"), REQUIRE(!own);
        if (own && (error = net_main(own, call.in, call.out))) SAYS(error, "not enough memory");
        int has_failed = allocations > failing;
        failing = -1;
        if (own) REQUIRE(result(own, 1) == expected);
        net_close(own), other_close(fresh);
        if (!has_failed) return REQUIRE(n > 20);
    }
}

static void *serve(void *expected) {
    for (int i = 0; i < 3; i++) {
        net *own;
        OK(net_open(&own, 2 + i * 30));
        for (int j = 0; j < 3; j++) REQUIRE(result(own, 2) == *(uint64_t *)expected);
        net_close(own);
    }
    return NULL;
}

static void threads(net *model) {
    uint64_t expected = result(model, 2);
    pthread_t callers[4];
    for (int i = 0; i < 4; i++) REQUIRE(!pthread_create(&callers[i], NULL, serve, &expected));
    for (int i = 0; i < 4; i++) pthread_join(callers[i], NULL);
}

static void two_libraries(net *model) {
    other *second;
    OK(other_open(&second, 0));
    uint64_t expected = result(model, 1);
    float x[512];
    for (int i = 0; i < 512; i++) x[i] = i == 3;
    kiln_tensor in = {x, KILN_F32, 2, {1, 512}}, out;
    OK(other_main(second, &in, &out));
    REQUIRE(((float *)out.data)[1] == 512 + 3 && result(model, 1) == expected);
    other_close(second);
}

// Adds up how often the other threads have run. Returns -1 unless they are all asleep.
static long switches_of_workers(void) {
    DIR *tasks = opendir("/proc/self/task");
    long total = 0, count;
    for (struct dirent *task; (task = readdir(tasks)) && total >= 0;) {
        char path[300], line[200];
        if (!atoi(task->d_name) || atoi(task->d_name) == getpid()) continue;
        snprintf(path, sizeof path, "/proc/self/task/%s/status", task->d_name);
        FILE *file = fopen(path, "r");
        while (total >= 0 && fgets(line, sizeof line, file)) {
            if (!strncmp(line, "State:", 6) && !strstr(line, "sleeping")) total = -1;
            else if (sscanf(line, "voluntary_ctxt_switches: %ld", &count) == 1) total += count;
        }
        fclose(file);
    }
    closedir(tasks);
    return total;
}

static void idle(net *model) {
    result(model, 1);
    for (int tries = 0; switches_of_workers() < 0; tries++) REQUIRE(tries < 1000), usleep(10000);
    long before = switches_of_workers();
    usleep(50000);
    REQUIRE(switches_of_workers() == before);
}

static void forked(net *model) {
    uint64_t expected = result(model, 1);
    int status = 1;
    if (!fork()) REQUIRE(result(model, 1) == expected), net_close(model), _exit(0);
    wait(&status);
    REQUIRE(status == 0);
}

static void float_mode(net *model) {
    volatile float tiny = 1e-40f;
    result(model, 1);
    REQUIRE(tiny * 2 > 0);
}

#define CHECK(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(net *);
} checks[] = {
    CHECK(bad_calls), CHECK(any_alignment), CHECK(outputs_as_inputs), CHECK(state),
    CHECK(allocating), CHECK(without_memory), CHECK(threads), CHECK(two_libraries),
    CHECK(idle), CHECK(forked), CHECK(float_mode),
};

int main(int count, char **names) {
    for (int i = 1; i < count; i++)
        for (size_t j = 0; j < sizeof checks / sizeof *checks; j++)
            if (!strcmp(names[i], checks[j].name)) {
                net *model;
                OK(net_open(&model, 2));
                checks[j].run(model);
                net_close(model);
                puts(names[i]);
            }
}
