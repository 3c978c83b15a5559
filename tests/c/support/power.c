#include "support/power.h"

#include "base/buffer.h"
#include "os/path.h"
#include "support/disk.h"
#include "support/outside.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

enum { MAX_NODES = 256, MAX_EVENTS = 1024, NAME_BYTES = 96, NONE = -1 };

/* With more unsynced changes than this, the subsets are sampled. */
enum { EXHAUSTIVE_CHANGES = 7, SAMPLES = 40 };

/* A file or folder, under whatever names. The recorded folder is node 0. */
typedef struct node {
    ino_t inode;
    bool is_folder;
} node;

typedef struct entry {
    int folder;
    char name[NAME_BYTES];
    int node; /* NONE for a removed name */
} entry;

typedef enum event_kind { NAME, WRITE, GROW, RESIZE, SYNC, ACKNOWLEDGE } event_kind;

typedef struct event {
    event_kind kind;
    int node; /* whose sync makes it safe */
    entry entries[2];
    int entry_count;
    const char *data; /* for a sync, the path */
    int64_t offset;   /* for an acknowledgement, the number */
    size_t size;
} event;

static node nodes[MAX_NODES];
static int node_count;
static event events[MAX_EVENTS];
static size_t event_count;
static wp_arena arena;

/* ---- Recording ------------------------------------------------------------------------------- */

/* This runs on the library's threads, where cmocka cannot fail a test. */
static void require(bool condition) {
    if (!condition) {
        (void)fputs("The power-cut simulator is out of room, or has lost track.\n", stderr);
        abort();
    }
}

/* Inode numbers are used again, so the latest node with one is the living one. */
static int node_of(const struct stat *facts) {
    int found = node_count - 1;
    while (found >= 0 && nodes[found].inode != facts->st_ino) {
        found--;
    }
    return found;
}

static int node_at(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0 ? node_of(&facts) : NONE;
}

static void add_node(const char *path) {
    struct stat facts;
    require(node_count < MAX_NODES && lstat(path, &facts) == 0);
    nodes[node_count++] = (node){facts.st_ino, S_ISDIR(facts.st_mode)};
}

static void add_event(event one) {
    require(event_count < MAX_EVENTS && one.node != NONE);
    events[event_count++] = one;
}

static entry entry_at(const char *path) {
    wp_path parent;
    wp_path_parent(&parent, path);
    entry found = {.folder = node_at(parent.text), .node = node_at(path)};
    require(snprintf(found.name, NAME_BYTES, "%s", wp_path_name(path)) < NAME_BYTES);
    return found;
}

static void add_names(const char *path, const char *other) {
    event one = {NAME, .entries = {entry_at(path)}, .entry_count = other ? 2 : 1};
    one.node = one.entries[0].folder;
    if (other) {
        one.entries[1] = entry_at(other);
    }
    add_event(one);
}

static void add_write(int file, const char *data, off_t offset, size_t size) {
    add_event((event){WRITE, file, .data = wp_arena_copy(&arena, data, size), .offset = offset,
                      .size = size});
}

static void observe(const disk_call *call, ssize_t result) {
    struct stat facts = {0};
    if (result < 0) {
        return;
    }
    int file = call->fd > 0 && fstat(call->fd, &facts) == 0 ? node_of(&facts) : NONE;
    size_t half = (size_t)result / 2;
    switch (call->kind) {
    case DISK_CREATE:
    case DISK_MKDIR:
        if (call->kind == DISK_MKDIR || call->created) {
            add_node(call->path);
            add_names(call->path, NULL);
        }
        break;
    case DISK_UNLINK:
    case DISK_RMDIR:
        add_names(call->path, NULL);
        break;
    case DISK_LINK:
        add_names(call->to, NULL);
        break;
    case DISK_RENAME:
        add_names(call->to, call->path);
        break;
    case DISK_WRITE:
        add_write(file, call->data, call->offset, half);
        add_write(file, (const char *)call->data + half, call->offset + (off_t)half, result - half);
        break;
    case DISK_ALLOCATE:
    case DISK_TRUNCATE:
        add_event((event){call->kind == DISK_ALLOCATE ? GROW : RESIZE, file, .size = call->size});
        break;
    case DISK_SYNC:
        add_event((event){SYNC, file, .data = wp_arena_text(&arena, call->path)});
        break;
    default:
        break;
    }
}

void power_record(const char *folder) {
    wp_arena_free(&arena);
    node_count = 0;
    event_count = 0;
    assert_int_equal(mkdir(folder, 0777), 0);
    add_node(folder);
    disk_set_observer(observe);
}

void power_acknowledge(int64_t number) {
    add_event((event){ACKNOWLEDGE, .offset = number});
}

void power_stop(void) {
    disk_set_observer(NULL);
}

static size_t find_sync(size_t sync) {
    size_t at = 0;
    while (at < event_count && (events[at].kind != SYNC || sync-- > 0)) {
        at++;
    }
    return at;
}

size_t power_sync_count(void) {
    size_t count = 0;
    while (find_sync(count) < event_count) {
        count++;
    }
    return count;
}

const char *power_sync_path(size_t sync) {
    return events[find_sync(sync)].data;
}

/* ---- Rebuilding ------------------------------------------------------------------------------ */

/* One state of the disk: which events reached it. */
typedef struct outcome {
    int64_t acknowledged;
    bool kept[MAX_EVENTS];
} outcome;

typedef struct tree {
    const outcome *outcome;
    const entry *entries[2 * MAX_EVENTS];
    size_t entry_count;
    char paths[MAX_NODES][4 * NAME_BYTES]; /* where each node was first built */
} tree;

static void set_entry(tree *into, const entry *one) {
    size_t at = 0;
    while (at < into->entry_count && (into->entries[at]->folder != one->folder ||
                                      strcmp(into->entries[at]->name, one->name) != 0)) {
        at++;
    }
    into->entries[at] = one;
    into->entry_count += at == into->entry_count;
}

static void build_file(const tree *from, int file, const char *path) {
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0666);
    assert_return_code(fd, 0);
    for (const event *one = events; one < events + event_count; one++) {
        if (!from->outcome->kept[one - events] || one->node != file) {
            continue;
        }
        if (one->kind == WRITE) {
            assert_int_equal(pwrite(fd, one->data, one->size, one->offset), one->size);
        } else if (one->kind == RESIZE || lseek(fd, 0, SEEK_END) < (off_t)one->size) {
            assert_int_equal(ftruncate(fd, (off_t)one->size), 0);
        }
    }
    close(fd);
}

static void build_node(tree *from, int index, const char *path) {
    if (!nodes[index].is_folder && from->paths[index][0]) {
        assert_int_equal(link(from->paths[index], path), 0);
        return;
    }
    (void)snprintf(from->paths[index], sizeof from->paths[index], "%s", path);
    if (!nodes[index].is_folder) {
        build_file(from, index, path);
        return;
    }
    assert_int_equal(mkdir(path, 0777), 0);
    for (size_t i = 0; i < from->entry_count; i++) {
        const entry *one = from->entries[i];
        if (one->folder == index && one->node != NONE) {
            char inner[sizeof from->paths[0]];
            (void)snprintf(inner, sizeof inner, "%s/%s", path, one->name);
            build_node(from, one->node, inner);
        }
    }
}

static void build(const outcome *state, const char *folder) {
    static tree built;
    memset(&built, 0, sizeof built);
    built.outcome = state;
    for (size_t i = 0; i < event_count; i++) {
        for (int j = 0; state->kept[i] && j < events[i].entry_count; j++) {
            set_entry(&built, &events[i].entries[j]);
        }
    }
    remove_tree(folder);
    build_node(&built, 0, folder);
}

static bool is_change(const event *one) {
    return one->kind != SYNC && one->kind != ACKNOWLEDGE;
}

void power_rebuild(const char *folder) {
    outcome all = {0};
    for (size_t i = 0; i < event_count; i++) {
        all.kept[i] = is_change(&events[i]);
    }
    build(&all, folder);
}

/* ---- Cutting --------------------------------------------------------------------------------- */

/* Marks what is safe after `cut` events, and lists the changes that are not. */
static size_t find_unsafe(size_t cut, size_t dropped, outcome *state, size_t *unsafe) {
    bool synced[MAX_NODES] = {false};
    size_t count = 0;
    *state = (outcome){0};
    for (size_t i = cut; i-- > 0;) {
        const event *one = &events[i];
        if (one->kind == SYNC) {
            synced[one->node] |= i != dropped;
        } else if (one->kind == ACKNOWLEDGE) {
            state->acknowledged = state->acknowledged ? state->acknowledged : one->offset;
        } else if (synced[one->node]) {
            state->kept[i] = true;
        } else {
            unsafe[count++] = i;
        }
    }
    return count;
}

/* A sample holds each change alone, all but each, none, all, and then subsets at random. */
static bool survives(size_t change, size_t changes, size_t subset) {
    if (changes <= EXHAUSTIVE_CHANGES) {
        return (subset >> change) & 1U;
    }
    if (subset < 2 * (changes + 1)) {
        return (change == subset / 2) == subset % 2;
    }
    return wp_order_seed(changes, subset, change, 0) & 1U;
}

/* Neighbouring cuts share most of their states. */
static bool is_new(const outcome *state, wp_buffer *seen) {
    uint64_t hash = XXH3_64bits(state, sizeof *state);
    if (seen->size && memmem(seen->data, seen->size, &hash, sizeof hash)) {
        return false;
    }
    wp_buffer_add(seen, &hash, sizeof hash);
    return true;
}

power_result power_cut_everywhere(const char *folder, bool (*is_sound)(int64_t acknowledged),
                                  size_t dropped_sync) {
    power_result result = {.survived = true};
    wp_buffer seen = {0};
    size_t dropped = find_sync(dropped_sync);
    for (size_t cut = dropped < event_count ? dropped : 0; result.survived && cut <= event_count;
         cut++) {
        outcome state;
        size_t unsafe[MAX_EVENTS];
        size_t count = find_unsafe(cut, dropped, &state, unsafe);
        size_t subsets = count <= EXHAUSTIVE_CHANGES ? 1U << count : 2 * (count + 1) + SAMPLES;
        for (size_t subset = 0; result.survived && subset < subsets; subset++) {
            for (size_t i = 0; i < count; i++) {
                state.kept[unsafe[i]] = survives(i, count, subset);
            }
            if (is_new(&state, &seen)) {
                build(&state, folder);
                result.survived = is_sound(state.acknowledged);
                result.states++;
            }
        }
        result.cuts++;
    }
    wp_buffer_free(&seen);
    return result;
}
