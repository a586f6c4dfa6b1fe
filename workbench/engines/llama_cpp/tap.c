/* Preloaded into llama-server. It chooses the tokens that are fed, and writes what the model
 * computes to a node log, which node_log.py reads.
 *
 * Before each request, the file `plan` appears in the folder $WORKBENCH_TAP. It holds 32-bit
 * integers: whether to record the graph; the first position to compute logits for; the number of
 * prompts; and for each its length, its last token, and how many tokens to force, followed by those.
 * Without forced tokens, the likeliest is fed. Until there is a plan, nothing is touched.
 *
 * It includes no header of llama.cpp, so that one library suits every build. These two structs have
 * had one layout since build 6441 at least.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct Tensor {
    int32_t type;
    void *buffer;
    int64_t sizes[4];
    size_t strides[4];
    int32_t op, op_params[16], flags;
    struct Tensor *sources[10], *view_of;
    size_t view_offset;
    void *data;
    char name[64];
} Tensor;

typedef struct {
    int32_t rows;
    int32_t *tokens;
    float *embeddings;
    int32_t *positions, *sequence_counts, **sequences;
    int8_t *outputs;
} Batch;

typedef struct {
    char kind[16], name[64], backend[16], type[16];
    int64_t sizes[4], strides[4], bytes;
} Event;

typedef struct {
    const int32_t *prompt; /* in the plan; NULL until the prompt's last token has come */
    int32_t number, fed, likeliest;
} Slot;

typedef bool (*Callback)(Tensor *, bool, void *);
enum { CANDIDATES = 8, MOST_SLOTS = 1024, F32 = 0 };
enum { RECORDS, FIRST_OUTPUT, PROMPTS, PLAN_HEAD };
enum { LENGTH, LAST_TOKEN, FORCED, PROMPT_HEAD };

#define THEIRS(type, name, ...) \
    static type (*name)(__VA_ARGS__); \
    if (!name) name = dlsym(RTLD_NEXT, #name)

static FILE *node_log;
static int32_t *plan;
static Slot slots[MOST_SLOTS];
static void *scheduler;
static const Tensor *latest; /* the last tensor whose values were written */
static bool wants_positions;

static void put(Event *event, const void *data) {
    static const char padding[8];
    size_t size = event->bytes, spare = -size % sizeof padding;
    if (fwrite(event, sizeof *event, 1, node_log) != 1 || fwrite(data, 1, size, node_log) != size ||
        fwrite(padding, 1, spare, node_log) != spare || fflush(node_log)) {
        perror("workbench: cannot write the node log");
        _exit(74);
    }
}

static void put_table(const char *kind, const char *type, const void *data, int rows, int width) {
    Event event = {.sizes = {width, rows, 1, 1}, .strides = {4, 4 * width}};
    event.bytes = (int64_t)4 * rows * width;
    strcpy(event.kind, kind);
    strcpy(event.type, type);
    put(&event, data);
}

/* An event with no bytes has the values of the one before. */
static void put_tensor(const char *kind, const char *name, Tensor *node, Tensor *tensor) {
    THEIRS(size_t, ggml_nbytes, const Tensor *);
    THEIRS(const char *, ggml_type_name, int);
    THEIRS(void, ggml_backend_tensor_get, const Tensor *, void *, size_t, size_t);
    THEIRS(void *, ggml_backend_sched_get_tensor_backend, void *, Tensor *);
    THEIRS(const char *, ggml_backend_name, void *);
    static void *copy;
    static size_t room;
    Event event = {.bytes = !tensor || tensor == latest ? 0 : ggml_nbytes(tensor)};
    snprintf(event.kind, sizeof event.kind, "%s", kind);
    snprintf(event.name, sizeof event.name, "%s", name);
    void *backend = ggml_backend_sched_get_tensor_backend(scheduler, node);
    snprintf(event.backend, sizeof event.backend, "%s", ggml_backend_name(backend));
    if (event.bytes) {
        if (room < (size_t)event.bytes) copy = realloc(copy, room = event.bytes);
        ggml_backend_tensor_get(tensor, copy, 0, event.bytes);
        snprintf(event.type, sizeof event.type, "%s", ggml_type_name(tensor->type));
        for (int axis = 0; axis < 4; axis++) {
            event.sizes[axis] = tensor->sizes[axis];
            event.strides[axis] = tensor->strides[axis];
        }
        latest = tensor;
    }
    put(&event, copy);
}

static bool is_weight(const Tensor *tensor) {
    return tensor && (strstr(tensor->name, ".weight") || strstr(tensor->name, ".bias"));
}

static bool starts(const Tensor *node, const char *prefix) {
    return !strncmp(node->name, prefix, strlen(prefix));
}

/* The scheduler first asks whether a node is wanted, and calls again once it has been computed. No
 * operation that is chosen here writes over the sources that are read after it.
 */
static bool on_node(Tensor *node, bool asks, void *unused) {
    THEIRS(const char *, ggml_op_desc, const Tensor *);
    Tensor **from = node->sources;
    const char *op = ggml_op_desc(node);
    bool is_logits = !strcmp(node->name, "result_output"), is_sum = !strcmp(op, "ADD");
#define IS(name) (!strcmp(op, name))
#define WANTED if (asks) return true
    if (IS("GET_ROWS") && is_weight(from[0]) && strstr(from[0]->name, "token_embd.") &&
        !strstr(from[0]->name, "_token_embd.")) {
        WANTED;
        latest = NULL, wants_positions = true;
        put_tensor("tokens", "", node, from[1]);
        put_tensor("output", from[0]->name, node, node);
    } else if (IS("SCALE") && starts(node, "inp_scaled")) {
        WANTED;
        put_tensor("scaled", "", node, node);
    } else if (IS("ROPE") && wants_positions) {
        WANTED;
        wants_positions = false;
        put_tensor("positions", "", node, from[1]);
    } else if (IS("MUL_MAT") && is_weight(from[0])) {
        WANTED;
        put_tensor("input", from[0]->name, node, from[1]);
        put_tensor("output", from[0]->name, node, node);
    } else if ((IS("MUL") || is_sum) && is_weight(from[1])) {
        WANTED;
        put_tensor("output", from[1]->name, node, node);
    } else if (is_sum && node->sizes[2] == 1 && from[0]->sizes[1] == from[1]->sizes[1]) {
        WANTED;
        put_tensor("sum", "", node, node);
    } else if (IS("MUL_MAT_ID") && strstr(from[0]->name, "down")) {
        WANTED;
        put_tensor("choices", from[0]->name, node, from[2]);
    } else if (IS("MUL") && starts(node, "ffn_moe_weighted")) {
        WANTED;
        put_tensor("weights", "", node, from[1]);
    } else if (IS("MUL_MAT") && from[0]->type == F32 && !from[0]->sources[0]) {
        WANTED; /* a constant matrix, by which newer builds rotate what a quantised cache holds */
        put_tensor("rotation", "", node, NULL);
    }
    if (is_logits && !asks) put_tensor("logits", "", node, node);
    return is_logits || !asks;
}

static void attach(void) {
    static void (*set)(void *, Callback, void *);
    if (!set) set = dlsym(RTLD_NEXT, "ggml_backend_sched_set_eval_callback");
    if (scheduler) set(scheduler, plan && plan[RECORDS] ? on_node : NULL, NULL);
}

void ggml_backend_sched_set_eval_callback(void *own, Callback callback, void *data) {
    scheduler = own;
    attach();
}

void ggml_backend_sched_free(void *own) {
    static void (*release)(void *);
    if (!release) release = dlsym(RTLD_NEXT, "ggml_backend_sched_free");
    if (own == scheduler) scheduler = NULL;
    release(own);
}

static FILE *open_own(const char *name, const char *mode, bool removes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("WORKBENCH_TAP"), name);
    FILE *file = fopen(path, mode);
    if (file && removes) unlink(path);
    return file;
}

static void read_plan(void) {
    FILE *file = open_own("plan", "rb", true);
    if (!file) return;
    fseek(file, 0, SEEK_END);
    long size = ftell(file);
    rewind(file);
    plan = realloc(plan, size);
    if (fread(plan, size, 1, file) != 1) _exit(74);
    fclose(file);
    if (node_log) fclose(node_log);
    if (!(node_log = open_own("node_log", "ab", false))) _exit(74);
    memset(slots, 0, sizeof slots);
    attach();
}

/* No two prompts of a plan have both their length and their last token in common. */
static void recognise(Slot *slot, int32_t length, int32_t token) {
    const int32_t *prompt = plan + PLAN_HEAD;
    for (int n = 0; n < plan[PROMPTS]; n++, prompt += PROMPT_HEAD + prompt[FORCED])
        if (prompt[LENGTH] == length && prompt[LAST_TOKEN] == token) *slot = (Slot){prompt, n};
}

/* A row's number, its likeliest tokens and their logprobs. All are NaN if any logit is. */
static void score(const float *logits, int vocabulary, int row, float *out) {
    int best[CANDIDATES], found = 0;
    for (int token = 0; token < vocabulary; token++) {
        int at = found < CANDIDATES ? found++ : CANDIDATES;
        for (; at && logits[token] > logits[best[at - 1]]; at--)
            if (at < CANDIDATES) best[at] = best[at - 1];
        if (at < CANDIDATES) best[at] = token;
    }
    double total = 0, top = logits[best[0]];
    for (int token = 0; token < vocabulary; token++) total += expf(logits[token] - top);
    out[0] = row;
    for (int n = 0; n < CANDIDATES; n++) {
        out[1 + n] = best[n % found];
        out[1 + CANDIDATES + n] = logits[best[n % found]] - top - log(total);
    }
}

int32_t llama_decode(void *context, Batch batch) {
    static int32_t (*decode)(void *, Batch);
    if (!decode) decode = dlsym(RTLD_NEXT, "llama_decode");
    THEIRS(float *, llama_get_logits_ith, void *, int32_t);
    THEIRS(void *, llama_get_model, void *);
    THEIRS(void *, llama_model_get_vocab, void *);
    THEIRS(int32_t, llama_vocab_n_tokens, void *);
    read_plan();
    if (!plan || !batch.tokens || !batch.positions || !batch.outputs) return decode(context, batch);

    int rows = batch.rows, scored = 0;
    int32_t *tokens = malloc(4 * rows), (*table)[4] = malloc(16 * rows);
    int8_t *outputs = malloc(rows);
    Slot before[MOST_SLOTS];
    memcpy(before, slots, sizeof slots);
    for (int row = 0; row < rows; row++) {
        int32_t sequence = batch.sequences[row][0], position = batch.positions[row];
        Slot *slot = &slots[sequence % MOST_SLOTS];
        tokens[row] = batch.tokens[row];
        if (slot->prompt) {
            bool is_forced = slot->fed < slot->prompt[FORCED];
            tokens[row] = is_forced ? slot->prompt[PROMPT_HEAD + slot->fed] : slot->likeliest;
            slot->fed++;
        } else if (batch.outputs[row]) {
            recognise(slot, position + 1, tokens[row]);
        }
        outputs[row] = batch.outputs[row] || position >= plan[FIRST_OUTPUT];
        int32_t cells[] = {sequence, position, tokens[row], slot->prompt ? slot->number : -1};
        memcpy(table[row], cells, sizeof cells);
    }
    put_table("batch", "i32", table, rows, 4);
    batch.tokens = tokens, batch.outputs = outputs;
    int32_t status = decode(context, batch);
    if (status) { /* the server tries again, with fewer rows */
        memcpy(slots, before, sizeof slots);
        put_table("refused", "i32", &status, 1, 1);
    } else if (!plan[RECORDS]) {
        int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
        float (*best)[1 + 2 * CANDIDATES] = malloc(rows * sizeof *best);
        for (int row = 0; row < rows; row++) {
            if (!outputs[row]) continue;
            score(llama_get_logits_ith(context, row), vocabulary, row, best[scored]);
            slots[table[row][0] % MOST_SLOTS].likeliest = best[scored++][1];
        }
        if (scored) put_table("best", "f32", best, scored, 1 + 2 * CANDIDATES);
        free(best);
    }
    free(tokens), free(table), free(outputs);
    return status;
}
