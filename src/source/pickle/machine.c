/* The pickle stack machine. The table at the end lists its opcodes under pickletools' names. */
#include "source/pickle/build.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    HIGHEST_PROTOCOL = 5,
    STOP = '.',
    MARKED = 0xFF, /* for a count: all that was pushed since the last mark */
    MAX_INTEGER_BYTES = 1 << 20,
    /* Picklers number the memo in order, so an index far ahead only wastes memory. */
    MEMO_SLACK = 1 << 16
};

#define MAX_LINE_BYTES (256 * WP_MIB)

typedef struct machine {
    wp_pickle *pickle;
    wp_byte_cursor *cursor;
    wp_error *error;
    wp_value **stack;
    size_t depth;
    size_t stack_capacity;
    size_t *marks;
    size_t mark_count;
    size_t mark_capacity;
    wp_value **memo;
    size_t memo_size;
    size_t memo_capacity;
    size_t memo_count;
    wp_buffer line;
    wp_buffer name;
} machine;

typedef struct opcode {
    wp_status (*run)(machine *self, const struct opcode *code);
    uint8_t size; /* bytes of the number that follows, or how many values are taken */
    wp_value_kind kind;
    wp_literal_fn *literal;
} opcode;

/* After a step past the end the cursor gives zeros, and its own message tells the true cause. */
static wp_status damaged(const machine *self, const char *cause) {
    WP_TRY(self->cursor->status);
    return WP_FAIL(self->error, WP_CORRUPT, "%s is damaged: its pickle %s near byte %" PRIu64 ".",
                   self->pickle->path, cause, self->cursor->position);
}

static wp_status unsupported(const machine *self, const char *what) {
    return WP_FAIL(self->error, WP_UNSUPPORTED, "%s has a pickle with %s.", self->pickle->path,
                   what);
}

static wp_status past_limit(const machine *self, uint64_t limit, const char *what) {
    return WP_FAIL(self->error, WP_UNSUPPORTED,
                   "%s has a pickle with more than the limit of %" PRIu64 " million %s.",
                   self->pickle->path, limit / 1000000, what);
}

static wp_status count_value(machine *self) {
    uint64_t limit = wp_pickle_max_values(self->pickle);
    return ++self->pickle->value_count > limit ? past_limit(self, limit, "values") : WP_OK;
}

static wp_status push(machine *self, wp_value *value) {
    WP_TRY(count_value(self));
    WP_TRY(WP_RESERVE(self->stack, self->stack_capacity, self->depth + 1, self->error));
    self->stack[self->depth++] = value;
    return WP_OK;
}

static size_t reachable(const machine *self) {
    return self->depth - (self->mark_count ? self->marks[self->mark_count - 1] : 0);
}

/* `taken` is valid until the next push. */
static wp_status pop(machine *self, size_t count, wp_values *taken) {
    if (count == MARKED && self->mark_count) {
        count = reachable(self);
        self->mark_count--;
    } else if (count == MARKED || count > reachable(self)) {
        return damaged(self, "takes a value that is not there");
    }
    self->depth -= count;
    *taken = (wp_values){.items = self->stack + self->depth, .count = (uint32_t)count};
    return WP_OK;
}

static wp_status top(machine *self, wp_value **value) {
    if (!reachable(self)) {
        return damaged(self, "takes a value that is not there");
    }
    *value = self->stack[self->depth - 1];
    return WP_OK;
}

/* ---- Scalars and strings --------------------------------------------------------------------- */

static wp_status push_scalar(machine *self, wp_value_kind kind, uint64_t bits) {
    wp_value *value = NULL;
    WP_TRY(wp_value_new(self->pickle, kind, &value, self->error));
    value->integer = (int64_t)bits;
    return push(self, value);
}

static wp_status run_constant(machine *self, const opcode *code) {
    return push_scalar(self, code->kind, code->size);
}

/* Only the integer of four bytes is signed, and only the float is big-endian. */
static wp_status run_number(machine *self, const opcode *code) {
    uint64_t bits = wp_cursor_number(self->cursor, code->size);
    if (code->kind == WP_VALUE_REAL) {
        bits = __builtin_bswap64(bits);
    } else if (code->size == 4) {
        bits = (uint64_t)(int32_t)bits;
    }
    return push_scalar(self, code->kind, bits);
}

static wp_status run_long(machine *self, const opcode *code) {
    uint64_t size = wp_cursor_number(self->cursor, code->size);
    if (size > MAX_INTEGER_BYTES) {
        return unsupported(self, "an integer past the limit of 1 MiB");
    }
    wp_value *value = NULL;
    WP_TRY(wp_cursor_text(self->cursor, size, &self->line));
    WP_TRY(wp_literal_binary(self->pickle, (const uint8_t *)self->line.data, size, &value,
                             self->error));
    return push(self, value);
}

static wp_status run_string(machine *self, const opcode *code) {
    uint64_t size = wp_cursor_number(self->cursor, code->size);
    wp_value *value = NULL;
    if (size <= WP_PICKLE_SHORT_BYTES) {
        WP_TRY(wp_cursor_text(self->cursor, size, &self->line));
        WP_TRY(wp_value_new_string(self->pickle, code->kind, self->line.data, size, &value,
                                   self->error));
    } else {
        wp_region stored;
        WP_TRY(wp_cursor_take(self->cursor, size, &stored));
        WP_TRY(wp_value_new_stored(self->pickle, code->kind, &stored, &value, self->error));
    }
    return push(self, value);
}

static wp_status run_literal(machine *self, const opcode *code) {
    wp_value *value = NULL;
    WP_TRY(wp_cursor_line(self->cursor, MAX_LINE_BYTES, &self->line));
    WP_TRY(code->literal(self->pickle, &self->line, &value, self->error));
    return push(self, value);
}

/* ---- Containers ------------------------------------------------------------------------------ */

static wp_status run_container(machine *self, const opcode *code) {
    wp_values taken;
    wp_value *value = NULL;
    WP_TRY(pop(self, code->size, &taken));
    if (code->kind == WP_VALUE_DICT && taken.count % 2) {
        return damaged(self, "has a key with no value");
    }
    WP_TRY(wp_value_new(self->pickle, code->kind, &value, self->error));
    WP_TRY(wp_values_extend(self->pickle, &value->list, taken.items, taken.count, self->error));
    if (code->kind == WP_VALUE_PERSISTENT) {
        WP_TRY(wp_values_extend(self->pickle, &self->pickle->persistent, &value, 1, self->error));
    }
    return push(self, value);
}

static wp_status run_fill(machine *self, const opcode *code) {
    wp_values taken;
    wp_value *target = NULL;
    WP_TRY(pop(self, code->size, &taken));
    WP_TRY(top(self, &target));
    bool keyed = code->kind == WP_VALUE_DICT;
    if (keyed && taken.count % 2) {
        return damaged(self, "has a key with no value");
    }
    wp_values *list = &target->list;
    if (target->kind == WP_VALUE_OBJECT) {
        list = keyed ? &target->object->pairs : &target->object->items;
    } else if (target->kind != code->kind) {
        return damaged(self, "adds to a value that cannot hold items");
    }
    return wp_values_extend(self->pickle, list, taken.items, taken.count, self->error);
}

/* ---- Objects --------------------------------------------------------------------------------- */

static wp_status push_global(machine *self, const char *module, const char *name) {
    if (!*module || !*name) {
        return damaged(self, "has a class or function with no name");
    }
    if (strcmp(module, "joblib.numpy_pickle") == 0) {
        return unsupported(self, "joblib's arrays in it. Load it with joblib and save it as .npz");
    }
    /* Protocols before 3 keep Python 2's names. */
    module = strcmp(module, "__builtin__") == 0 ? "builtins" : module;
    module = strcmp(module, "copy_reg") == 0 ? "copyreg" : module;
    char text[2 * WP_PICKLE_SHORT_BYTES + 2];
    (void)snprintf(text, sizeof text, "%s.%s", module, name);
    self->pickle->names_mxnet |= strncmp(text, "mxnet.", strlen("mxnet.")) == 0;
    wp_value *value = NULL;
    WP_TRY(wp_value_new_string(self->pickle, WP_VALUE_GLOBAL, text, strlen(text), &value,
                               self->error));
    return push(self, value);
}

static wp_status run_global(machine *self, const opcode *code) {
    (void)code;
    WP_TRY(wp_cursor_line(self->cursor, WP_PICKLE_SHORT_BYTES, &self->line));
    WP_TRY(wp_cursor_line(self->cursor, WP_PICKLE_SHORT_BYTES, &self->name));
    return push_global(self, wp_buffer_string(&self->line), wp_buffer_string(&self->name));
}

static wp_status run_stack_global(machine *self, const opcode *code) {
    wp_values taken;
    WP_TRY(pop(self, code->size, &taken));
    return push_global(self, wp_value_text(taken.items[0]), wp_value_text(taken.items[1]));
}

/* Only the program that wrote the pickle knows which class has this number. */
static wp_status run_extension(machine *self, const opcode *code) {
    uint64_t number = wp_cursor_number(self->cursor, code->size);
    char name[32];
    (void)snprintf(name, sizeof name, "extension_%" PRIu64, number);
    return push_global(self, "copyreg", name);
}

static wp_status run_call(machine *self, const opcode *code) {
    wp_values taken;
    wp_value *value = NULL;
    WP_TRY(pop(self, code->size, &taken));
    if (taken.items[1]->kind != WP_VALUE_TUPLE) {
        return damaged(self, "has a call whose arguments are not a tuple");
    }
    WP_TRY(wp_pickle_call(self->pickle, taken.items[0], taken.items[1], &value, self->error));
    if (taken.count == 3 && value->kind == WP_VALUE_OBJECT) {
        value->object->kwargs = taken.items[2];
    }
    return push(self, value);
}

/* Python 2's classic classes: INST names the class after the arguments, and OBJ puts it first. */
static wp_status run_instance(machine *self, const opcode *code) {
    bool named = code->kind == WP_VALUE_GLOBAL;
    if (named) {
        WP_TRY(run_global(self, code));
    }
    wp_values taken;
    WP_TRY(pop(self, MARKED, &taken));
    if (!taken.count) {
        return damaged(self, "has an instance with no class");
    }
    wp_value *args = NULL;
    wp_value *value = NULL;
    WP_TRY(wp_value_new(self->pickle, WP_VALUE_TUPLE, &args, self->error));
    WP_TRY(wp_values_extend(self->pickle, &args->list, taken.items + !named, taken.count - 1,
                            self->error));
    WP_TRY(wp_pickle_call(self->pickle, taken.items[named ? taken.count - 1 : 0], args, &value,
                          self->error));
    return push(self, value);
}

static wp_status run_build(machine *self, const opcode *code) {
    wp_values taken;
    wp_value *target = NULL;
    WP_TRY(pop(self, code->size, &taken));
    WP_TRY(top(self, &target));
    if (target->kind != WP_VALUE_OBJECT) {
        return damaged(self, "gives state to a value that is not an object");
    }
    target->object->state = taken.items[0];
    return WP_OK;
}

static wp_status run_persistent_line(machine *self, const opcode *code) {
    WP_TRY(run_literal(self, code));
    return run_container(self, code);
}

/* ---- The stack and the memo ------------------------------------------------------------------ */

static wp_status run_mark(machine *self, const opcode *code) {
    (void)code;
    WP_TRY(count_value(self));
    WP_TRY(WP_RESERVE(self->marks, self->mark_capacity, self->mark_count + 1, self->error));
    self->marks[self->mark_count++] = self->depth;
    return WP_OK;
}

/* POP takes the mark itself when nothing lies above it. */
static wp_status run_pop(machine *self, const opcode *code) {
    wp_values taken;
    return pop(self, reachable(self) ? code->size : MARKED, &taken);
}

static wp_status run_duplicate(machine *self, const opcode *code) {
    (void)code;
    wp_value *value = NULL;
    WP_TRY(top(self, &value));
    return push(self, value);
}

static wp_status read_index(machine *self, const opcode *code, uint64_t *index) {
    if (code->size) {
        *index = wp_cursor_number(self->cursor, code->size);
        return self->cursor->status;
    }
    WP_TRY(wp_cursor_line(self->cursor, WP_PICKLE_SHORT_BYTES, &self->line));
    char *end = NULL;
    *index = strtoull(wp_buffer_string(&self->line), &end, 10);
    return self->line.size && !*end ? WP_OK : damaged(self, "has a malformed reference");
}

static wp_status remember(machine *self, uint64_t index) {
    if (index > self->memo_count + MEMO_SLACK || index > wp_pickle_max_values(self->pickle)) {
        return damaged(self, "numbers its values out of order");
    }
    WP_TRY(WP_RESERVE(self->memo, self->memo_capacity, index + 1, self->error));
    while (self->memo_size <= index) {
        self->memo[self->memo_size++] = NULL;
    }
    self->memo_count += !self->memo[index];
    return top(self, &self->memo[index]);
}

static wp_status run_put(machine *self, const opcode *code) {
    uint64_t index = 0;
    WP_TRY(read_index(self, code, &index));
    return remember(self, index);
}

static wp_status run_memoize(machine *self, const opcode *code) {
    (void)code;
    return remember(self, self->memo_count);
}

static wp_status run_get(machine *self, const opcode *code) {
    uint64_t index = 0;
    WP_TRY(read_index(self, code, &index));
    if (index >= self->memo_size || !self->memo[index]) {
        return damaged(self, "refers to a value that it never stored");
    }
    return push(self, self->memo[index]);
}

/* A frame's length is only a hint for buffering. */
static wp_status run_skip(machine *self, const opcode *code) {
    wp_cursor_number(self->cursor, code->size);
    return WP_OK;
}

static wp_status run_protocol(machine *self, const opcode *code) {
    uint64_t protocol = wp_cursor_number(self->cursor, code->size);
    return protocol > HIGHEST_PROTOCOL ? unsupported(self, "a protocol later than 5") : WP_OK;
}

static wp_status run_buffer(machine *self, const opcode *code) {
    (void)code;
    return unsupported(self, "out-of-band buffers, whose data is not in the file");
}

static const opcode opcodes[256] = {
    ['N'] = {run_constant, 0, WP_VALUE_NONE, NULL},              /* NONE */
    [0x89] = {run_constant, 0, WP_VALUE_FLAG, NULL},             /* NEWFALSE */
    [0x88] = {run_constant, 1, WP_VALUE_FLAG, NULL},             /* NEWTRUE */
    ['K'] = {run_number, 1, WP_VALUE_INTEGER, NULL},             /* BININT1 */
    ['M'] = {run_number, 2, WP_VALUE_INTEGER, NULL},             /* BININT2 */
    ['J'] = {run_number, 4, WP_VALUE_INTEGER, NULL},             /* BININT */
    ['G'] = {run_number, 8, WP_VALUE_REAL, NULL},                /* BINFLOAT */
    [0x8A] = {.run = run_long, .size = 1},                       /* LONG1 */
    [0x8B] = {.run = run_long, .size = 4},                       /* LONG4 */
    ['I'] = {.run = run_literal, .literal = wp_literal_integer}, /* INT */
    ['L'] = {.run = run_literal, .literal = wp_literal_integer}, /* LONG */
    ['F'] = {.run = run_literal, .literal = wp_literal_real},    /* FLOAT */
    ['S'] = {.run = run_literal, .literal = wp_literal_string},  /* STRING */
    ['V'] = {.run = run_literal, .literal = wp_literal_unicode}, /* UNICODE */
    ['U'] = {run_string, 1, WP_VALUE_OLD_STRING, NULL},          /* SHORT_BINSTRING */
    ['T'] = {run_string, 4, WP_VALUE_OLD_STRING, NULL},          /* BINSTRING */
    [0x8C] = {run_string, 1, WP_VALUE_TEXT, NULL},               /* SHORT_BINUNICODE */
    ['X'] = {run_string, 4, WP_VALUE_TEXT, NULL},                /* BINUNICODE */
    [0x8D] = {run_string, 8, WP_VALUE_TEXT, NULL},               /* BINUNICODE8 */
    ['C'] = {run_string, 1, WP_VALUE_BYTES, NULL},               /* SHORT_BINBYTES */
    ['B'] = {run_string, 4, WP_VALUE_BYTES, NULL},               /* BINBYTES */
    [0x8E] = {run_string, 8, WP_VALUE_BYTES, NULL},              /* BINBYTES8 */
    [0x96] = {run_string, 8, WP_VALUE_BYTES, NULL},              /* BYTEARRAY8 */

    [']'] = {run_container, 0, WP_VALUE_LIST, NULL},            /* EMPTY_LIST */
    ['l'] = {run_container, MARKED, WP_VALUE_LIST, NULL},       /* LIST */
    [')'] = {run_container, 0, WP_VALUE_TUPLE, NULL},           /* EMPTY_TUPLE */
    [0x85] = {run_container, 1, WP_VALUE_TUPLE, NULL},          /* TUPLE1 */
    [0x86] = {run_container, 2, WP_VALUE_TUPLE, NULL},          /* TUPLE2 */
    [0x87] = {run_container, 3, WP_VALUE_TUPLE, NULL},          /* TUPLE3 */
    ['t'] = {run_container, MARKED, WP_VALUE_TUPLE, NULL},      /* TUPLE */
    ['}'] = {run_container, 0, WP_VALUE_DICT, NULL},            /* EMPTY_DICT */
    ['d'] = {run_container, MARKED, WP_VALUE_DICT, NULL},       /* DICT */
    [0x8F] = {run_container, 0, WP_VALUE_SET, NULL},            /* EMPTY_SET */
    [0x91] = {run_container, MARKED, WP_VALUE_FROZENSET, NULL}, /* FROZENSET */
    ['a'] = {run_fill, 1, WP_VALUE_LIST, NULL},                 /* APPEND */
    ['e'] = {run_fill, MARKED, WP_VALUE_LIST, NULL},            /* APPENDS */
    ['s'] = {run_fill, 2, WP_VALUE_DICT, NULL},                 /* SETITEM */
    ['u'] = {run_fill, MARKED, WP_VALUE_DICT, NULL},            /* SETITEMS */
    [0x90] = {run_fill, MARKED, WP_VALUE_SET, NULL},            /* ADDITEMS */

    ['c'] = {.run = run_global},                                               /* GLOBAL */
    [0x93] = {.run = run_stack_global, .size = 2},                             /* STACK_GLOBAL */
    [0x82] = {.run = run_extension, .size = 1},                                /* EXT1 */
    [0x83] = {.run = run_extension, .size = 2},                                /* EXT2 */
    [0x84] = {.run = run_extension, .size = 4},                                /* EXT4 */
    ['R'] = {.run = run_call, .size = 2},                                      /* REDUCE */
    [0x81] = {.run = run_call, .size = 2},                                     /* NEWOBJ */
    [0x92] = {.run = run_call, .size = 3},                                     /* NEWOBJ_EX */
    ['i'] = {.run = run_instance, .kind = WP_VALUE_GLOBAL},                    /* INST */
    ['o'] = {.run = run_instance},                                             /* OBJ */
    ['b'] = {.run = run_build, .size = 1},                                     /* BUILD */
    ['Q'] = {run_container, 1, WP_VALUE_PERSISTENT, NULL},                     /* BINPERSID */
    ['P'] = {run_persistent_line, 1, WP_VALUE_PERSISTENT, wp_literal_unicode}, /* PERSID */

    ['('] = {.run = run_mark},                 /* MARK */
    ['0'] = {.run = run_pop, .size = 1},       /* POP */
    ['1'] = {.run = run_pop, .size = MARKED},  /* POP_MARK */
    ['2'] = {.run = run_duplicate},            /* DUP */
    ['p'] = {.run = run_put},                  /* PUT */
    ['q'] = {.run = run_put, .size = 1},       /* BINPUT */
    ['r'] = {.run = run_put, .size = 4},       /* LONG_BINPUT */
    [0x94] = {.run = run_memoize},             /* MEMOIZE */
    ['g'] = {.run = run_get},                  /* GET */
    ['h'] = {.run = run_get, .size = 1},       /* BINGET */
    ['j'] = {.run = run_get, .size = 4},       /* LONG_BINGET */
    [0x80] = {.run = run_protocol, .size = 1}, /* PROTO */
    [0x95] = {.run = run_skip, .size = 8},     /* FRAME */
    [0x97] = {.run = run_buffer},              /* NEXT_BUFFER */
    [0x98] = {.run = run_skip},                /* READONLY_BUFFER */
};

static wp_status run(machine *self, wp_value **out) {
    WP_TRY(WP_RESERVE(self->stack, self->stack_capacity, 1, self->error));
    uint64_t limit = 4 * wp_pickle_max_values(self->pickle);
    for (uint64_t count = 0; count < limit; count++) {
        uint8_t byte = wp_cursor_byte(self->cursor);
        WP_TRY(self->cursor->status);
        if (byte == STOP) {
            return self->depth == 1 ? top(self, out) : damaged(self, "does not end with one value");
        }
        const opcode *code = &opcodes[byte];
        WP_TRY(code->run ? code->run(self, code) : damaged(self, "has an unknown opcode"));
    }
    return past_limit(self, limit, "opcodes");
}

wp_status wp_pickle_parse(wp_pickle *pickle, wp_byte_cursor *cursor, wp_value **out) {
    machine self = {.pickle = pickle, .cursor = cursor, .error = cursor->error};
    uint64_t start = cursor->position;
    pickle->persistent = (wp_values){0};
    wp_status status = run(&self, out);
    pickle->parsed_bytes += cursor->position - start;
    free((void *)self.stack);
    free(self.marks);
    free((void *)self.memo);
    wp_buffer_free(&self.line);
    wp_buffer_free(&self.name);
    return status;
}
