/* Handing an offer from a writer to its caller's thread, and the answer back. */
#include "base/error.h"
#include "run/save_job.h"

wp_status wp_job_exchange(wp_save_job *job, wp_status status, const wp_buffer *mine, wp_texts *all,
                          wp_error *error) {
    wp_job_control *control = &job->control;
    wp_job_offer *offer = &job->exchange;
    /* The caller's thread cannot wait for itself. */
    if (!job->has_writer) {
        return status != WP_OK ? status : WP_FAIL(error, WP_NO_MEMORY, "Could not start a thread.");
    }
    pthread_mutex_lock(&control->mutex);
    offer->status = status;
    offer->mine = mine;
    offer->all = all;
    offer->error = error;
    offer->is_offered = true;
    pthread_cond_broadcast(&control->changed);
    while (offer->is_offered && !offer->is_cut_off) {
        pthread_cond_wait(&control->changed, &control->mutex);
    }
    bool answered = !atomic_exchange(&offer->is_offered, false);
    pthread_mutex_unlock(&control->mutex);
    return answered || status != WP_OK
               ? offer->status
               : WP_FAIL(error, WP_TIMEOUT, "The job ended before its ranks had agreed on it.");
}

void wp_job_answer(wp_save_job *job, wp_status status, bool cuts_off) {
    pthread_mutex_lock(&job->control.mutex);
    job->exchange.status = status;
    job->exchange.is_offered = false;
    job->exchange.is_cut_off = cuts_off;
    pthread_cond_broadcast(&job->control.changed);
    pthread_mutex_unlock(&job->control.mutex);
}

void wp_job_cut_off(wp_save_job *job) {
    pthread_mutex_lock(&job->control.mutex);
    job->exchange.is_cut_off = true;
    pthread_cond_broadcast(&job->control.changed);
    pthread_mutex_unlock(&job->control.mutex);
}
