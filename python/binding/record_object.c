#include "record_object.h"

typedef unsigned long long count;
typedef PyObject *row_maker(const ebb_step_trace *record, size_t index);

static PyObject *tier_row(const ebb_step_trace *record, size_t index) {
    const ebb_tier *tier = &record->options.tiers[index];
    return Py_BuildValue("(Kddd)", (count)tier->capacity_bytes, tier->read_bytes_per_s,
                         tier->write_bytes_per_s, tier->handling_ns_per_byte);
}

static PyObject *point_row(const ebb_step_trace *record, size_t index) {
    const ebb_point *point = &record->trace.points[index];
    return Py_BuildValue("(KKi)", (count)point->compute_ns, (count)point->unmovable_bytes,
                         (int)point->phase);
}

static PyObject *piece_row(const ebb_step_trace *record, size_t index) {
    const ebb_traced_piece *piece = &record->trace.pieces[index];
    return Py_BuildValue("(Kii)", (count)piece->size_bytes, (int)piece->role,
                         (int)piece->placement);
}

static PyObject *use_row(const ebb_step_trace *record, size_t index) {
    const ebb_use *use = &record->trace.uses[index];
    return Py_BuildValue("(IIIiI)", use->piece, use->first_point, use->last_point, (int)use->access,
                         use->fetch_point);
}

static PyObject *sample_row(const ebb_step_trace *record, size_t index) {
    _Static_assert(EBB_ROLE_COUNT == 4, "a new role is a new version of the trace file");
    const ebb_sample *origin = &record->samples[0];
    const ebb_sample *sample =
        index < record->trace.point_count ? &record->samples[index] : &record->end;
    const uint64_t *resident = sample->resident_bytes;
    return Py_BuildValue("(KKKKKKKKK)", (count)(sample->start_ns - origin->start_ns),
                         (count)sample->stall_ns, (count)(sample->read_bytes - origin->read_bytes),
                         (count)(sample->written_bytes - origin->written_bytes),
                         (count)sample->unmovable_bytes, (count)resident[0], (count)resident[1],
                         (count)resident[2], (count)resident[3]);
}

static bool add_table(PyObject *dict, const char *name, const ebb_step_trace *record,
                      size_t row_count, row_maker *make_row) {
    PyObject *table = PyList_New((Py_ssize_t)row_count);
    bool succeeded = table != NULL;
    for (size_t i = 0; succeeded && i < row_count; i++) {
        PyObject *row = make_row(record, i);
        succeeded = row && PyList_SetItem(table, (Py_ssize_t)i, row) == 0;
    }
    succeeded = succeeded && PyDict_SetItemString(dict, name, table) == 0;
    Py_XDECREF(table);
    return succeeded;
}

PyObject *ebb_py_record(const ebb_step_trace *record) {
    const ebb_trace *trace = &record->trace;
    size_t sample_count = trace->point_count ? trace->point_count + 1 : 0;
    PyObject *dict = Py_BuildValue("{sKsKsi}", "budget_bytes", (count)record->budget_bytes,
                                   "margin_bytes", (count)record->options.margin_bytes, "strategy",
                                   (int)record->options.strategy);
    if (dict && !(add_table(dict, "tiers", record, record->options.tier_count, tier_row) &&
                  add_table(dict, "points", record, trace->point_count, point_row) &&
                  add_table(dict, "pieces", record, trace->piece_count, piece_row) &&
                  add_table(dict, "uses", record, trace->use_count, use_row) &&
                  add_table(dict, "samples", record, sample_count, sample_row))) {
        Py_CLEAR(dict);
    }
    return dict;
}
