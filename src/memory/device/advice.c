/* An update takes as long as the slowest of the link, the disk and the host's arithmetic, which all
 * work at once. The device's own arithmetic is far faster than any of them. */
#include "memory/device/advice.h"

#include <math.h>

#include "base/numbers.h"

#define CLEARLY_FASTER 0.8

static double seconds(double amount, double rate) {
    return rate > 0 ? amount / rate : 0;
}

static double update_seconds(ebb_state_mode mode, const ebb_update_load *load,
                             const ebb_update_means *means) {
    size_t state_bytes = load->moment_bytes + load->master_bytes;
    size_t mapped_bytes = mode == EBB_STATE_VIRTUAL ? load->moment_bytes : 0;
    size_t away_bytes = mapped_bytes + ebb_excess(load->weight_bytes + state_bytes - mapped_bytes,
                                                  means->device_bytes);
    size_t link_bytes = away_bytes;
    double host_s = 0;
    if (mode == EBB_STATE_HOST) {
        away_bytes = state_bytes + ebb_excess(load->weight_bytes, means->device_bytes);
        link_bytes = load->weight_bytes;
        host_s = seconds((double)load->count, means->host_elements_per_s);
    }
    /* Reads and writes share the disk, while the link has a lane for each direction. */
    double disk_s =
        seconds(2 * (double)ebb_excess(away_bytes, means->ram_bytes), means->disk_bytes_per_s);
    return fmax(fmax(host_s, disk_s), seconds((double)link_bytes, means->link_bytes_per_s));
}

ebb_state_mode ebb_favoured_mode(ebb_state_mode current, const ebb_update_load *load,
                                 const ebb_update_means *means) {
    if (means->link_bytes_per_s == 0 || means->host_elements_per_s == 0) {
        return current;
    }
    ebb_state_mode favoured = current;
    double best_s = CLEARLY_FASTER * update_seconds(current, load, means);
    for (ebb_state_mode mode = 0; mode < EBB_STATE_MODE_COUNT; mode++) {
        double mode_s = update_seconds(mode, load, means);
        if (mode_s < best_s) {
            favoured = mode;
            best_s = mode_s;
        }
    }
    return favoured;
}
