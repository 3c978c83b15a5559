/* The thread with which a rank other than 0 uploads its own files, as rank 0 orders. */
#ifndef WP_RUN_SHARE_UPLOADER_H
#define WP_RUN_SHARE_UPLOADER_H

#include "run/board.h"

typedef struct wp_share_uploader wp_share_uploader;

typedef struct wp_share_settings {
    const char *url;
    const char *directory;
    wp_board board; /* with no place if that is the mirror */
    bool never_links;
    wp_say_fn say;
    void *context;
} wp_share_settings;

/* Borrows the texts. In a shared folder, a mirror that this rank cannot open is no failure: rank 0
 * then sends its files. */
wp_status wp_share_uploader_start(const wp_share_settings *settings, wp_share_uploader **out,
                                  wp_error *error);

/* The mirror, for any thread, or NULL. */
const wp_store_folder *wp_share_uploader_mirror(const wp_share_uploader *uploader);
/* The last order that it has seen. */
wp_upload_order wp_share_uploader_order(wp_share_uploader *uploader);

/* Both accept NULL. The first says that an order may come soon. */
void wp_share_uploader_alert(wp_share_uploader *uploader);
void wp_share_uploader_close(wp_share_uploader *uploader);

#endif
