/*
 * Sends samples to the coordinator as the JSON of protocol.SampleReport. The loop writes it itself,
 * because a return to Python would pause the traffic for tens of microseconds. For the same reason
 * it does not wait for a slow or suspended coordinator: the current sample grows instead.
 */
#include "endpoint.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* With at most this much unread, a pipe of the default capacity takes a whole report. */
#define MAX_UNREAD_BYTES (REPORT_FLUSH_BYTES / 4)
#define FLUSH_RETRY_NS MILLISECOND

static pthread_mutex_t output_lock = PTHREAD_MUTEX_INITIALIZER;

/* Takes output_lock only if it is free and `fd` has room. poll covers a socket. */
static bool try_lock_output(int fd)
{
    if (pthread_mutex_trylock(&output_lock))
        return false;
    int unread_bytes = 0;
    struct pollfd descriptor = {fd, POLLOUT, 0};
    ioctl(fd, FIONREAD, &unread_bytes);
    if (unread_bytes <= MAX_UNREAD_BYTES && poll(&descriptor, 1, 0))
        return true;
    pthread_mutex_unlock(&output_lock);
    return false;
}

static int write_and_unlock(int fd, const char *data, uint64_t length)
{
    int error = 0;
    while (length && !error) {
        ssize_t written = write(fd, data, length);
        if (written >= 0) {
            data += written;
            length -= (uint64_t)written;
        } else if (errno != EINTR) {
            error = errno;
        }
    }
    pthread_mutex_unlock(&output_lock);
    return error;
}

int write_output(int fd, const char *data, uint64_t length)
{
    pthread_mutex_lock(&output_lock);
    return write_and_unlock(fd, data, length);
}

/* Errors of the loop's writes are ignored: if the reader has exited, a watched fd is readable. */
void write_heartbeat(int fd)
{
    if (try_lock_output(fd))
        write_and_unlock(fd, "\n", 1);
}

static void append_text(struct report *report, const char *text)
{
    report->cursor = stpcpy(report->cursor, text);
}

/* Appends `value` and a comma. printf takes several times as long. */
static void append_number(struct report *report, uint64_t value)
{
    char digits[20];
    int count = 0;
    do
        digits[count++] = (char)('0' + value % 10);
    while (value /= 10);
    while (count)
        *report->cursor++ = digits[--count];
    *report->cursor++ = ',';
}

/* Replaces the comma after an array's last element. */
static void close_array(struct report *report)
{
    report->cursor -= report->cursor[-1] == ',';
    append_text(report, "],");
}

static void append_histogram(struct report *report, const struct histogram *histogram)
{
    if (!histogram->count)
        return append_text(report, "null,");
    append_text(report, "[");
    append_number(report, histogram->count);
    append_number(report, histogram->sum);
    append_number(report, histogram->min);
    append_number(report, histogram->max);
    report->cursor += sprintf(report->cursor, "%.0f,[", histogram->sum_squares);
    uint32_t length = histogram_export(histogram, report->pairs);
    for (uint32_t i = 0; i < length; i++)
        append_number(report, report->pairs[i]);
    close_array(report);
    close_array(report);
}

void report_begin(struct endpoint *e)
{
    struct report *report = e->report;
    report->cursor = report->text;
    report->due_ns = get_time_ns() + e->repeat.report_ns;
    append_text(report, "[\"SampleReport\",");
    append_number(report, e->repeat.run_number);
    append_number(report, e->repeat.endpoint_index);
    append_number(report, e->repeat.thread_index);
    append_text(report, "[");
}

static void flush_and_unlock(struct endpoint *e, bool is_last)
{
    struct report *report = e->report;
    close_array(report);
    append_text(report, is_last ? "true]\n" : "false]\n");
    write_and_unlock(e->repeat.report_fd, report->text, (uint64_t)(report->cursor - report->text));
    report_begin(e);
}

static void flush_blocking(struct endpoint *e, bool is_last)
{
    pthread_mutex_lock(&output_lock);
    flush_and_unlock(e, is_last);
}

static void flush_if_due(struct endpoint *e, uint64_t now)
{
    if (now < e->report->due_ns)
        return;
    if (try_lock_output(e->repeat.report_fd))
        flush_and_unlock(e, false);
    else
        e->report->due_ns = now + FLUSH_RETRY_NS;
}

static bool is_full(const struct report *report)
{
    return report->cursor > report->text + REPORT_FLUSH_BYTES;
}

bool report_make_room(struct endpoint *e, uint64_t now)
{
    if (is_full(e->report))
        flush_if_due(e, now);
    return !is_full(e->report);
}

void report_finish(struct endpoint *e)
{
    flush_blocking(e, true);
}

void report_append_sample(struct endpoint *e, const struct sample *sample)
{
    struct report *report = e->report;
    if (is_full(report)) /* the last sample of a run cannot be deferred */
        flush_blocking(e, false);
    append_text(report, "[");
    append_number(report, sample->start_ns);
    append_number(report, sample->end_ns);
    append_number(report, sample->count);
    append_text(report, sample->lost < 0 ? "-" : "");
    append_number(report, (uint64_t)(sample->lost < 0 ? -sample->lost : sample->lost));
    append_number(report, sample->stall_ns);
    append_number(report, sample->off_cpu_ns);
    append_number(report, sample->yielded_ns);
    append_histogram(report, &e->latency);
    append_histogram(report, &e->gaps);
    close_array(report);
    if (is_full(report))
        report->due_ns = 0;
    flush_if_due(e, sample->end_ns);
}
