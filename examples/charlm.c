/* A small character-level language model that can be killed at any moment. Started again, it goes
 * on from its last checkpoint and ends with the same bits as if it had never stopped.
 *
 *     charlm RUN_FOLDER [STEPS [TEXT_FILE...]]
 *
 * The model embeds the last CONTEXT bytes, passes them through one hidden layer with dropout and
 * predicts the next byte. It trains with AdamW. All the checkpointing is in train(). */
#include <waypost.h>

#include <glob.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BYTES = 256, CONTEXT = 6, EMBEDDING = 16, INPUTS = CONTEXT * EMBEDDING, HIDDEN = 128 };
enum { BATCH = 32, DEFAULT_STEPS = 2000, WARM_UP_STEPS = 50, REPORT_STEPS = 100, SEED = 1 };

static const float DROPOUT = 0.1F;
static const float PEAK_RATE = 0.006F;
static const float BETA1 = 0.9F;
static const float BETA2 = 0.99F;
static const float WEIGHT_DECAY = 0.05F;

/* The last row of each layer's matrix is its bias. */
typedef struct layers {
    float embedding[BYTES][EMBEDDING];
    float hidden[INPUTS + 1][HIDDEN];
    float output[HIDDEN + 1][BYTES];
} layers;

enum { PARAMETERS = sizeof(layers) / sizeof(float) };

typedef union parameters {
    layers layer;
    float all[PARAMETERS];
} parameters;

typedef struct activations {
    float input[INPUTS];
    float hidden[HIDDEN];
    float chances[BYTES];
} activations;

/* Everything that one step hands to the next, and so everything that a checkpoint must hold. */
static parameters weights;
static parameters average;
static parameters square_average;
static wp_random dropout;
static wp_cursor cursor;

static unsigned char *text;
static size_t text_size;

/* ---- The model ------------------------------------------------------------------------------- */

static void initialize(void) {
    wp_random_seed(&dropout, SEED);
    for (int i = 0; i < PARAMETERS; i++) {
        weights.all[i] = 0.2F * (float)(wp_random_uniform(&dropout) - 0.5);
    }
}

static void linear(int rows, int columns, const float *matrix, const float *in, float *out) {
    memcpy(out, matrix + rows * columns, columns * sizeof *out);
    for (int i = 0; i < rows; i++) {
        for (int j = 0; in[i] != 0 && j < columns; j++) {
            out[j] += in[i] * matrix[i * columns + j];
        }
    }
}

/* Adds to the matrix's gradient and sets the input's. An input of zero is one that the ReLU or
 * dropout turned off, so no gradient flows back through it. */
static void linear_backward(int rows, int columns, const float *matrix, const float *in,
                            const float *d_out, float *d_matrix, float *d_in) {
    for (int j = 0; j < columns; j++) {
        d_matrix[rows * columns + j] += d_out[j];
    }
    for (int i = 0; i < rows; i++) {
        float sum = 0;
        for (int j = 0; in[i] != 0 && j < columns; j++) {
            d_matrix[i * columns + j] += in[i] * d_out[j];
            sum += matrix[i * columns + j] * d_out[j];
        }
        d_in[i] = sum;
    }
}

static void softmax(float *values) {
    float highest = values[0];
    float sum = 0;
    for (int i = 1; i < BYTES; i++) {
        highest = fmaxf(highest, values[i]);
    }
    for (int i = 0; i < BYTES; i++) {
        values[i] = expf(values[i] - highest);
        sum += values[i];
    }
    for (int i = 0; i < BYTES; i++) {
        values[i] /= sum;
    }
}

static void forward(const unsigned char *context, bool training, activations *at) {
    for (int i = 0; i < CONTEXT; i++) {
        memcpy(at->input + i * EMBEDDING, weights.layer.embedding[context[i]],
               sizeof weights.layer.embedding[0]);
    }
    linear(INPUTS, HIDDEN, (float *)weights.layer.hidden, at->input, at->hidden);
    for (int i = 0; i < HIDDEN; i++) {
        at->hidden[i] = fmaxf(at->hidden[i], 0);
        if (training) {
            at->hidden[i] *= wp_random_uniform(&dropout) < DROPOUT ? 0 : 1 / (1 - DROPOUT);
        }
    }
    linear(HIDDEN, BYTES, (float *)weights.layer.output, at->hidden, at->chances);
    softmax(at->chances);
}

/* Adds the gradient of one sample's cross-entropy to `gradient`, and returns the cross-entropy. */
static float learn_from(const unsigned char *context, layers *gradient) {
    activations at;
    float d_hidden[HIDDEN];
    float d_input[INPUTS];
    forward(context, true, &at);
    float loss = -logf(at.chances[context[CONTEXT]]);

    float *d_output = at.chances;
    d_output[context[CONTEXT]] -= 1;
    linear_backward(HIDDEN, BYTES, (float *)weights.layer.output, at.hidden, d_output,
                    (float *)gradient->output, d_hidden);
    for (int i = 0; i < HIDDEN; i++) {
        d_hidden[i] /= 1 - DROPOUT;
    }
    linear_backward(INPUTS, HIDDEN, (float *)weights.layer.hidden, at.input, d_hidden,
                    (float *)gradient->hidden, d_input);
    for (int i = 0; i < INPUTS; i++) {
        gradient->embedding[context[i / EMBEDDING]][i % EMBEDDING] += d_input[i];
    }
    return loss;
}

static void print_sample(int length) {
    unsigned char context[CONTEXT];
    wp_random random;
    wp_random_seed(&random, SEED);
    memcpy(context, text, CONTEXT);
    printf("sample: ");
    for (int i = 0; i < length; i++) {
        activations at;
        forward(context, false, &at);
        int next = 0;
        double rest = wp_random_uniform(&random) - at.chances[0];
        while (rest > 0 && next < BYTES - 1) {
            rest -= at.chances[++next];
        }
        memmove(context, context + 1, CONTEXT - 1);
        context[CONTEXT - 1] = (unsigned char)next;
        putchar(next >= ' ' && next <= '~' ? next : ' ');
    }
    putchar('\n');
}

/* ---- Training -------------------------------------------------------------------------------- */

/* A linear warm-up, then a cosine down to a tenth of the peak. */
static float learning_rate(int64_t step, int64_t steps) {
    float warmth = fminf((float)step / WARM_UP_STEPS, 1);
    return PEAK_RATE * warmth * (0.55F + 0.45F * cosf(3.14159265F * (float)step / (float)steps));
}

static void adamw(const parameters *gradient, size_t samples, int64_t step, float rate) {
    float correction1 = 1 - powf(BETA1, (float)step);
    float correction2 = 1 - powf(BETA2, (float)step);
    for (int i = 0; i < PARAMETERS; i++) {
        float g = gradient->all[i] / (float)samples;
        average.all[i] = BETA1 * average.all[i] + (1 - BETA1) * g;
        square_average.all[i] = BETA2 * square_average.all[i] + (1 - BETA2) * g * g;
        float spread = sqrtf(square_average.all[i] / correction2) + 1e-8F;
        float update = average.all[i] / correction1 / spread + WEIGHT_DECAY * weights.all[i];
        weights.all[i] -= rate * update;
    }
}

/* Takes step number `step`, counting from 1, on the next shuffled batch. Returns its loss. */
static float train_step(int64_t step, int64_t steps) {
    static parameters gradient;
    wp_order order = {.struct_size = sizeof order,
                      .seed = SEED,
                      .count = text_size - CONTEXT,
                      .batch_size = BATCH,
                      .shuffle = true};
    uint64_t starts[BATCH];
    size_t samples = 0;
    while (samples == 0) { /* none at the end of an epoch */
        samples = wp_order_next(&order, &cursor, starts, NULL);
    }

    float loss = 0;
    memset(&gradient, 0, sizeof gradient);
    for (size_t i = 0; i < samples; i++) {
        loss += learn_from(text + starts[i], &gradient.layer) / (float)samples;
    }
    adamw(&gradient, samples, step, learning_rate(step, steps));
    if (step == 1 || step % REPORT_STEPS == 0) {
        printf("step %" PRIi64 "  epoch %" PRIu64 "  loss %.4f\n", step, cursor.epoch, loss);
    }
    return loss;
}

static wp_error error;

static void check(wp_status status) {
    if (status != WP_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(status == WP_STOPPED ? wp_exit_status() : 1);
    }
}

/* Saves, resumes and deletions are routine here, but damage or a wrong resume must show. */
static void show_warning(void *context, wp_level level, const char *message) {
    (void)context;
    if (level != WP_INFO && level != WP_NOTICE) {
        fprintf(stderr, "%s\n", message);
    }
}

static const wp_keep keep = {.struct_size = sizeof keep, .last = 3, .every_steps = 450};
static const wp_run_options options = {.struct_size = sizeof options,
                                       .every_steps = 150,
                                       .handle_signals = true,
                                       .keep = &keep,
                                       .on_message = show_warning};

static void train(const char *folder, int64_t steps) {
    wp_run *run = NULL;
    check(wp_run_open(folder, &options, &run, &error));
    check(wp_run_add_array(run, "weights", WP_FLOAT32, weights.all, PARAMETERS, &error));
    check(wp_run_add_array(run, "adamw/m", WP_FLOAT32, average.all, PARAMETERS, &error));
    check(wp_run_add_array(run, "adamw/v", WP_FLOAT32, square_average.all, PARAMETERS, &error));
    check(wp_run_add_bytes(run, "dropout", &dropout, sizeof dropout, &error));
    check(wp_run_add_bytes(run, "data", &cursor, sizeof cursor, &error));
    check(wp_run_resume(run, &error));
    printf("starting at step %" PRIi64 "\n", wp_run_step(run));

    while (wp_run_step(run) < steps) {
        float loss = train_step(wp_run_step(run) + 1, steps);
        check(wp_run_metric(run, "loss", loss, &error));
        check(wp_run_advance(run, &error));
    }
    check(wp_run_close(run, &error));
}

/* ---- The program ----------------------------------------------------------------------------- */

static void read_text(const char *path) {
    enum { PIECE = 1 << 20 };
    FILE *file = fopen(path, "rb");
    while (file && !feof(file) && !ferror(file)) {
        unsigned char *larger = realloc(text, text_size + PIECE);
        if (!larger) {
            break;
        }
        text = larger;
        text_size += fread(text + text_size, 1, PIECE, file);
    }
    if (!file || !feof(file)) {
        perror(path);
        exit(1);
    }
    fclose(file);
}

static void read_docs(void) {
    glob_t pages = {0};
    glob("README.md", 0, NULL, &pages);
    glob("docs/*.md", GLOB_APPEND, NULL, &pages);
    for (size_t i = 0; i < pages.gl_pathc; i++) {
        read_text(pages.gl_pathv[i]);
    }
    globfree(&pages);
}

int main(int argc, char **argv) {
    char *rest = "";
    int64_t steps = argc > 2 ? strtoll(argv[2], &rest, 10) : DEFAULT_STEPS;
    if (argc < 2 || argv[1][0] == '-' || steps < 1 || *rest) {
        fprintf(stderr, "Usage: charlm RUN_FOLDER [STEPS [TEXT_FILE...]]\n"
                        "With no text file, it reads README.md and docs/*.md.\n");
        return 2;
    }
    for (int i = 3; i < argc; i++) {
        read_text(argv[i]);
    }
    if (argc <= 3) {
        read_docs();
    }
    if (text_size <= CONTEXT) {
        fprintf(stderr, "There is too little text to learn from. Name a longer text file.\n");
        return 1;
    }

    setvbuf(stdout, NULL, _IOLBF, 0);
    initialize();
    train(argv[1], steps);
    print_sample(200);
    return 0;
}
