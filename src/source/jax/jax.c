/* Orbax's folders and Flax's msgpack files. They are recognised here, and read by the Python
 * package. */
#include "base/error.h"
#include "source/common/foreign.h"
#include "source/common/sniff.h"

static wp_status refuse(const char *path, const char *what, const char *package, wp_error *error) {
    return WP_FAIL(error, WP_UNSUPPORTED,
                   "%s is %s, which Waypost reads only from Python, through %s. After `pip install "
                   "%s`, use waypost.load(path), or make a copy that this command reads with "
                   "waypost.save(\"copy\", waypost.load(path)).",
                   path, what, package, package);
}

static wp_status refuse_orbax(wp_foreign *source, const char *path, wp_error *error) {
    (void)source;
    return refuse(path, "an Orbax checkpoint", "tensorstore", error);
}

static wp_status refuse_flax(wp_foreign *source, const char *path, wp_error *error) {
    (void)source;
    return refuse(path, "a Flax msgpack file", "msgpack", error);
}

/* msgpack has no magic. Flax writes a map whose keys are text. */
static bool recognise_flax(const wp_sample *file) {
    const uint8_t *at = (const uint8_t *)file->head;
    size_t map_bytes = *at > 0x80 && *at <= 0x8f ? 1 : *at == 0xde ? 3 : *at == 0xdf ? 5 : 0;
    at += map_bytes;
    size_t key_bytes = *at == 0xd9 ? *++at : (*at & 0xe0U) == 0xa0 ? *at & 0x1fU : 0;
    for (size_t i = 1; i <= key_bytes; i++) {
        if (at[i] < ' ') {
            return false;
        }
    }
    return map_bytes && key_bytes;
}

const wp_file_format wp_orbax_format = {"orbax", .read = refuse_orbax};
const wp_file_format wp_flax_format = {"flax", .endings = {".msgpack"}, .recognise = recognise_flax,
                                       .read = refuse_flax};
