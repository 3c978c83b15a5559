/* What torch.save writes: a zip with a member "<folder>/data.pkl" or, before 1.6, five pickles in
 * a row followed by the storages. */
#ifndef WP_SOURCE_TORCH_TORCH_H
#define WP_SOURCE_TORCH_TORCH_H

#include "source/common/strided.h"
#include "source/formats.h"
#include "source/pickle/pickle.h"
#include "source/pickle/tree.h"
#include "source/zip/zip.h"

/* Also explains why a TorchScript archive is refused. */
wp_status wp_torch_read(wp_foreign *source, const char *path, wp_node **out, wp_error *error);

wp_convert_fn wp_convert_torch, wp_convert_module;

/* Storages: the flat buffers that torch's tensors view. A pickle names each by a persistent id,
 * ("storage", class, key, device, count), and the bytes lie outside it. */

/* The `meaning` of a persistent id. */
typedef struct wp_torch_storage {
    wp_region region;
    wp_element element;
    const char *quantized; /* "qint8" and so on, or NULL */
    bool big_endian;
} wp_torch_storage;

/* Parses the pickle in `<folder>data.pkl`, and finds its storages in `<folder>data/`. */
wp_status wp_torch_parse_zip(wp_pickle *pickle, wp_zip *zip, size_t member, wp_value **out,
                             wp_error *error);
/* Parses a whole file in the legacy format. */
wp_status wp_torch_parse_legacy(wp_pickle *pickle, const wp_region *region, wp_value **out,
                                wp_error *error);

#endif
