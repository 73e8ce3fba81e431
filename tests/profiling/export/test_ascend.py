import pytest
from hypothesis import given
from hypothesis import strategies as st

from npulab.profiling.export.ascend.steps import Overlap
from npulab.profiling.export.profile import profiles
from npulab.profiling.run.selection import select
from tests.profiling.export.handmade import (
    Timeline,
    collective,
    handmade,
    kernel,
    read_csv,
    read_json,
    simulated_once,
)


@pytest.fixture
def read(export):
    """One file of one rank's export."""

    def call(name, run=None, rank=0, steps=None):
        (path,) = (path for path in export(run or handmade(), "ascend", ranks=rank, steps=steps) if path.match(name))
        return read_csv(path) if path.suffix == ".csv" else read_json(path)

    return call


def cells(rows, *columns):
    return [[row[column] for column in columns] for row in rows]


def line(row):
    return "|".join(row.values())


def test_a_rank_has_the_folder_of_a_real_profile(export, out):
    paths = export(handmade(), "ascend", ranks=1)
    tables = "PROF_000001_19700101000000000_npulab/mindstudio_profiler_output"
    assert [path.relative_to(out / "rank1_19700101000000_ascend_pt").as_posix() for path in paths] == [
        "ASCEND_PROFILER_OUTPUT/communication.json",
        "ASCEND_PROFILER_OUTPUT/communication_matrix.json",
        "ASCEND_PROFILER_OUTPUT/kernel_details.csv",
        "ASCEND_PROFILER_OUTPUT/memory_record.csv",
        "ASCEND_PROFILER_OUTPUT/op_statistic.csv",
        "ASCEND_PROFILER_OUTPUT/operator_memory.csv",
        "ASCEND_PROFILER_OUTPUT/step_trace_time.csv",
        "ASCEND_PROFILER_OUTPUT/trace_view.json",
        f"{tables}/op_summary_19700101000000.csv",
        f"{tables}/step_trace_19700101000000.csv",
        "profiler_info_1.json",
    ]


def test_a_kernels_row_gives_its_times_cores_and_operands(read):
    first = read("kernel_details.csv")[0]
    assert ",".join(first) == (
        "Step Id,Model ID,Task ID,Stream ID,Name,Type,OP State,Accelerator Core,Start Time(us),Duration(us),"
        "Wait Time(us),Block Dim,Mix Block Dim,HF32 Eligible,Input Shapes,Input Data Types,Input Formats,"
        "Output Shapes,Output Data Types,Output Formats,Context ID,"
        "aicore_time(us),aic_mac_time(us),aiv_time(us),aiv_vec_time(us),mac_time(us)"
    )
    assert line(first).startswith(
        '0|0|3|0|mm|MatMul|static|AI_CORE|12.000|20.000|2.000|24|0|NO|"64,32;32,8"|FLOAT16;DT_BF16|ND;ND|""|FLOAT|ND|'
    )


def test_pipeline_counters_that_are_not_simulated_are_absent(read):
    counters = "Accelerator Core", "aicore_time(us)", "aic_mac_time(us)", "aiv_time(us)", "aiv_vec_time(us)"
    assert cells(read("kernel_details.csv")[:3], *counters) == [
        ["AI_CORE", "20.000", "N/A", "0.000", "0.000"],
        ["AI_VECTOR_CORE", "0.000", "0.000", "30.000", "N/A"],
        ["AI_CPU", "N/A", "N/A", "N/A", "N/A"],
    ]


def test_a_kernels_wait_is_the_time_since_any_kernel_last_ran(read):
    rows = read("op_summary_*", rank=1, steps=1)
    assert cells(rows, "Device_id", "Op Name", "Task Start Time(us)", "Task Wait Time(us)") == [
        ["1", "mm", "112.000", "2.000"],
        ["1", "act", "139.000", "1.000"],
        ["1", "side", "150.000", "0.000"],
        ["1", "update", "191.000", "21.000"],
    ]


def test_op_statistics_come_longest_first(read):
    assert list(map(line, read("op_statistic.csv"))) == [
        "0|Relu|AI_VECTOR_CORE|4|90.000|15.000|22.500|30.000|52.941",
        "0|MatMul|AI_CORE|2|40.000|20.000|20.000|20.000|23.529",
        "0|TopK|AI_CPU|2|40.000|20.000|20.000|20.000|23.529",
    ]


def test_a_step_is_split_into_computing_exposed_communication_and_free_time(read):
    assert read("step_trace_time.csv", steps=1) == [
        {
            "Step": "1",
            "Computing": "72.000",
            "Communication(Not Overlapped)": "20.000",
            "Overlapped": "37.000",
            "Communication": "57.000",
            "Free": "8.000",
            "Stage": "100.000",
            "Bubble": "0.000",
            "Communication(Not Overlapped and Exclude Receive)": "20.000",
            "Preparing": "2.000",
        }
    ]


spans = st.lists(st.tuples(st.integers(0, 99), st.integers(1, 30)).map(lambda s: (s[0], min(100, sum(s)))), max_size=6)


@given(spans, spans)
def test_the_split_of_a_step_agrees_with_counting_each_microsecond(computing, communication):
    rows = [kernel(stream, "k", "Relu", "vector", *span) for stream, span in enumerate(computing)]
    rows += [collective(10 + n, *span, sequence=n) for n, span in enumerate(communication)]
    (profile,) = profiles(select(handmade(lambda *_: rows, ranks=1, steps=1)))
    overlap = Overlap.of(*profile.steps)
    busy, talking = ({us for span in each for us in range(*span)} for each in (computing, communication))

    def microseconds(found):
        return [ns // 1000 - 10 for span in found for ns in range(*span, 1000)]

    assert microseconds(overlap.computing) == sorted(busy)
    assert microseconds(overlap.exposed) == sorted(talking - busy)
    assert microseconds(overlap.free) == sorted(set(range(100)) - busy - talking)


def pipeline(rank, ranks):
    """Rank 0 sends to rank 1, which computes during the first 10 µs of that."""
    silent_side = {"input_types" if rank else "output_types": []}
    return [kernel(0, "k", "Relu", "vector", 0, 30), collective(1, 20, 60, "send", "Send", **silent_side)]


def test_time_in_a_receive_is_a_bubble(read):
    columns = "Stage", "Bubble", "Communication(Not Overlapped)", "Communication(Not Overlapped and Exclude Receive)"
    sender, receiver = (read("step_trace_time.csv", handmade(pipeline), rank, steps=0) for rank in (0, 1))
    assert cells(sender + receiver, *columns) == [
        ["100.000", "0.000", "30.000", "30.000"],
        ["60.000", "40.000", "30.000", "0.000"],
    ]


def test_msprofs_step_trace_gives_phases_and_reduces(read):
    assert list(map(line, read("step_trace_1*"))) == [
        "0|0|12.000|63.000|110.000|100.000|51.000|47.000|N/A|0|33.000|57.000",
        "0|1|112.000|163.000|210.000|100.000|51.000|47.000|2.000|0|133.000|57.000",
    ]


def test_the_memory_record_counts_variables_and_live_tensors_but_not_the_host(read):
    rows = read("memory_record.csv", steps=0)
    levels = [(float(row["Timestamp(us)"]), float(row["Total Allocated(MB)"])) for row in rows]
    assert levels == [(2, 1), (12, 2), (33, 4), (63, 3), (106, 1), (110, 1)]
    assert {row["Total Reserved(MB)"] for row in rows} == {"5.000"}


def test_a_tensor_is_allocated_in_its_writers_host_slice_and_released_by_its_last_reader(read):
    rows = read("operator_memory.csv", steps=1)
    assert cells(rows, "Name", "Size(KB)", "Release Time(us)") == [
        ["mm", "1024.000", "163.000"],
        ["act", "2048.000", "206.000"],
    ]
    ((start, end),) = Timeline(read("trace_view.json", steps=1)).spans(cat="cpu_op", name="MatMul")
    assert 111.98 < start < float(rows[0]["Allocation Time(us)"]) < end < 112


def test_the_timeline_has_the_tracks_that_readers_look_for(read):
    timeline = Timeline(read("trace_view.json", steps=0))
    assert timeline.spans(process="Ascend Hardware", thread="Stream 2") == [(50, 70)]
    assert timeline.spans(process="Communication", thread="Group 0 Communication") == [(33, 90)]
    assert timeline.spans(process="Communication", thread="Plane 0", name="Notify_Wait") == [(34, 40)]
    assert timeline.spans(process="Overlap Analysis", name="Computing") == [(12, 32), (33, 70), (91, 106)]
    assert timeline.spans(process="Overlap Analysis", name="Communication(Not Overlapped)") == [(70, 90)]
    assert timeline.spans(process="Overlap Analysis", name="Free") == [(10, 12), (32, 33), (90, 91), (106, 110)]
    assert timeline.spans(name="FP_BP Time 0") == [(12, 63)]


def test_each_flow_joins_the_very_starts_of_an_operator_and_its_task(read):
    timeline = Timeline(read("trace_view.json", steps=0))
    flows = timeline.flows()
    assert [(operator["name"], task["name"]) for operator, task in flows] == [
        ("MatMul", "mm"),
        ("Relu", "act"),
        ("AllReduce", "hcom_allReduce__0_0_0"),
        ("TopK", "side"),
        ("Relu", "update"),
        ("Identity", "keep"),
    ]
    for side, phase in enumerate("sf"):
        assert [event["ts"] for event in timeline.find(phase)] == [flow[side]["ts"] for flow in flows]


def test_a_collectives_time_is_split_into_waiting_and_transit(read):
    operations = read("communication.json")["step1"]["collective"]
    assert list(operations) == ["hcom_allReduce__0_0_1@0", "Total Op Info"]
    assert operations["Total Op Info"]["Communication Time Info"] == {
        "Start Timestamp(us)": 133,
        "Elapse Time(ms)": 0.057,
        "Transit Time(ms)": 0.05,
        "Wait Time(ms)": 0.006,
        "Synchronization Time(ms)": 0.006,
        "Idle Time(ms)": 0.001,
        "Wait Time Ratio": 0.1071,
        "Synchronization Time Ratio": 0.1071,
    }


def test_an_all_reduce_sends_twice_its_buffer_less_its_own_share(read):
    total = read("communication.json", handmade(ranks=4))["step0"]["collective"]["Total Op Info"]
    links = total["Communication Bandwidth Info"]
    assert {name: link["Transit Size(MB)"] for name, link in links.items()} == {
        "RDMA": 0,
        "HCCS": 3,
        "PCIE": 0,
        "SDMA": 3,
    }
    assert links["HCCS"]["Bandwidth(GB/s)"] == 60


def sent(links):
    return {key: (link["Transport Type"], link["Transit Size(MB)"]) for key, link in links.items()}


@pytest.mark.parametrize(
    ("exchange", "key", "to_the_peer", "over_the_network"),
    [("all_reduce", "allreduce", 2, 1), ("all_gather", "allgather", 1, 0.5), ("all_to_all", "alltoall", 0.5, 1)],
)
def test_the_matrix_tells_links_in_a_server_from_the_network(read, exchange, key, to_the_peer, over_the_network):
    run = handmade(lambda *_: [collective(1, 30, 80, exchange)], ranks=4, ranks_per_server=2)
    links = read("communication_matrix.json", run, rank=3)["step0"]["collective"][f"{key}-total@0"]
    assert sent(links) == {"3-3": ("LOCAL", 0), "3-2": ("HCCS", to_the_peer), "3-1": ("RDMA", over_the_network)}


def test_a_send_is_point_to_point_and_counted_on_the_sender_alone(read):
    sender, receiver = (read("communication_matrix.json", handmade(pipeline), rank)["step0"] for rank in (0, 1))
    assert sender["collective"] == {}
    assert sent(sender["p2p"]["send-total@0"]) == {"0-0": ("LOCAL", 0), "0-1": ("HCCS", 2)}
    assert sent(receiver["p2p"]["receive-total@0"]) == {"1-1": ("LOCAL", 0)}


def test_a_rank_that_was_not_simulated_has_its_stand_ins_times_and_its_own_links(read):
    run = simulated_once(handmade())
    assert read("step_trace_time.csv", run, rank=1) == read("step_trace_time.csv", run, rank=0)
    assert cells(read("operator_memory.csv", run, 1, steps=0), "Name", "Device Type") == [
        ["mm", "NPU:1"],
        ["act", "NPU:1"],
    ]
    assert list(read("communication_matrix.json", run, rank=1)["step0"]["collective"]["allreduce-top1@0"]) == [
        "1-1",
        "1-0",
    ]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"])
def test_a_name_that_a_spreadsheet_would_run_is_marked_as_text(read, name):
    run = handmade(lambda *_: [kernel(0, name, name, "vector", 1, 2)], steps=1)
    assert cells(read("kernel_details.csv", run), "Name", "Type") == [[f"'{name}"] * 2]
    assert (
        cells(read("op_summary_*", run), "Op Name") == cells(read("op_statistic.csv", run), "OP Type") == [[f"'{name}"]]
    )
    assert Timeline(read("trace_view.json", run)).spans(process="Ascend Hardware", name=name) == [(11, 12)]


def test_quotes_commas_and_line_breaks_in_a_name_stay_in_its_cell(read):
    name = 'a,"b"\r\n=c\r\\层</script>'
    run = handmade(lambda *_: [kernel(0, name, "Relu", "vector", 1, 2)], steps=1)
    assert cells(read("kernel_details.csv", run), "Name", "Type") == [[name, "Relu"]]
