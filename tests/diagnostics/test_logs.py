import bz2
import gzip
import io
import json
import lzma
import textwrap
import tracemalloc
from itertools import chain

import pytest
from rich.console import Console
from rich.traceback import Traceback

from memguard.diagnostics import log_lines
from memguard.diagnostics.explain import explain_log
from memguard.diagnostics.oom import classify, parse_figures
from memguard.errors import FileFormatError
from memguard.units import GIB, KIB, MIB
from tests.diagnostics.messages import ASYNC, CUDA_FOOTER, FRAGMENTED, HOST, NCCL, oom, traceback
from tests.diagnostics.test_oom import TEXTS

STEP = "step 12 | loss 0.25 | memory 31.2GiB | 词错率 3.1\n"
LOG = STEP * 3 + traceback(FRAGMENTED)


def read(log, warn=pytest.fail):
    return list(explain_log(io.BytesIO(log.encode() if isinstance(log, str) else log), "train.log", warn))


def summary(log):
    return [(finding.line_number, finding.rank, finding.figures) for finding in read(log)]


def hard_wrap(text, width):
    return "".join(f"{line[at : at + width]}\n" for line in text.splitlines() for at in range(0, len(line), width))


def test_every_known_error_is_found_once_in_one_log():
    texts = [text for text in chain(*TEXTS.values()) if text and "speaker" not in text and "209" not in text]
    findings = read("".join(traceback(text, "RuntimeError", prefix=f"[rank{n}]: ") for n, text in enumerate(texts)))
    assert [(finding.rank, finding.kind) for finding in findings] == list(enumerate(map(classify, texts)))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "gbk"]
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_encodings_with_crlf(encoding, pack):
    assert summary(pack(LOG.replace("\n", "\r\n").encode(encoding))) == [(7, None, parse_figures(FRAGMENTED))]


def test_a_hole_at_the_start_is_not_utf16():
    assert summary(bytes(5000) + LOG.encode()) == summary(LOG)


def test_a_large_hole_is_not_searched(monkeypatch):
    searched, search = [], log_lines._near_needles
    monkeypatch.setattr(log_lines, "_near_needles", lambda blocks: search(searched.append(len(b)) or b for b in blocks))
    log = LOG.encode() + bytes(20 * MIB) + LOG.encode()
    assert [finding.line_number for finding in read(log)] == [7, 14]
    assert 0 < sum(searched) < MIB


def test_gzip_members_follow_each_other():
    assert [finding.line_number for finding in read(gzip.compress(LOG.encode()) * 2)] == [7, 14]


@pytest.mark.parametrize(("ending", "word"), [(slice(-12), "cut off"), (slice(None), "damaged")])
def test_a_broken_gzip_gives_what_it_has(ending, word):
    warnings = []
    packed = gzip.compress((LOG + STEP * 50).encode())[ending] + (b"junk" if word == "damaged" else b"")
    assert len(read(packed, warnings.append)) == 1
    assert [word in warning for warning in warnings] == [True]


def test_a_gzip_that_was_never_closed_gives_its_last_line():
    packed, warnings = io.BytesIO(), []
    with gzip.open(packed, "wb") as file:
        file.write((STEP * 9000 + LOG).encode())
        file.flush()
        assert [error.figures for error in read(packed.getvalue(), warnings.append)] == [parse_figures(FRAGMENTED)]
    assert len(warnings) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gbk"])
@pytest.mark.parametrize("start", ["\x1b[31m█▏\x1b[0m\r| 1/10", "训练日志的错误率很高 step 3 ", "a😀 b"])
def test_a_start_that_is_unlike_prose(encoding, start):
    assert summary((start * 3000 + LOG).encode(encoding, "replace")) == summary(LOG)


def test_a_pipe_that_gives_one_byte_at_a_time():
    class Pipe(io.RawIOBase):
        data = io.BytesIO(gzip.compress(LOG.encode()))

        def readable(self):
            return True

        def readinto(self, buffer):
            return self.data.readinto(buffer[:1])

    pipe = io.BufferedReader(Pipe())
    assert [error.line_number for error in explain_log(pipe, "<stdin>", pytest.fail)] == [7]
    assert not pipe.closed


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}"), ('{"a": [', "]}")])
@pytest.mark.parametrize("depth", [400, 2000, 200_000])
def test_deeply_nested_json(opening, closing, depth):
    line = opening * depth + json.dumps(FRAGMENTED) + closing * depth
    assert [error.figures for error in read(line + "\n")] == [parse_figures(FRAGMENTED)]


def test_a_dump_is_not_a_log():
    with pytest.raises(FileFormatError, match="memguard inspect"):
        read(b"PK\x03\x04" + LOG.encode())


@pytest.mark.parametrize(
    ("prefix", "rank"),
    [
        ("[rank3]: ", 3),
        ("[default3]:", 3),
        ("[default1]:[rank9]: ", 9),
        (" 3: ", 3),
        ("[1,3]<stderr>:", 3),
        ("2025-03-01T10:15:00.123Z ", None),
        ("[2025-03-01 10:15:00,123] ERROR - [rank3]: ", 3),
        ("\x1b[36m(RayTrainWorker pid=77, ip=10.0.0.1)\x1b[0m ", None),
    ],
)
def test_prefixes_on_wrapped_lines(prefix, rank):
    assert summary(traceback(textwrap.fill(FRAGMENTED, 30), prefix=prefix)) == [(4, rank, parse_figures(FRAGMENTED))]


@pytest.mark.parametrize(("lead", "rank"), [("[Rank 2] skipped: ", 2), ("[train.py:80] (2/8) ", 2), ("crank 2 ", None)])
def test_a_rank_in_the_loggers_own_words(lead, rank):
    assert [finding.rank for finding in read(lead + oom())] == [rank]


def test_a_terminal_of_any_width():
    for width in range(30, 130):
        found = read(hard_wrap(traceback(FRAGMENTED, "RuntimeError", prefix="[rank1]: "), width))
        assert [(finding.rank, finding.figures) for finding in found] == [(1, parse_figures(FRAGMENTED))], width


def test_interleaved_ranks_keep_their_own_figures():
    messages = [oom(requested=rank + 2, allocated=30 + rank, device=rank) for rank in range(8)]
    ranks = [traceback(textwrap.fill(text, 40), prefix=f"{n}: ").splitlines(True) for n, text in enumerate(messages)]
    found = read("".join(chain(*zip(*ranks, strict=True))))
    assert [(finding.rank, finding.figures) for finding in found] == list(enumerate(map(parse_figures, messages)))


def test_an_error_printed_over_a_progress_bar():
    bar = "\rEpoch 0:  10%|█         | 1/10 [00:01<00:09]"
    assert summary(f"{STEP}{bar * 5000}[rank2]: RuntimeError: {oom()}\n") == [(2, 2, parse_figures(oom()))]


@pytest.mark.parametrize("width", [80, 140])
def test_a_rich_traceback_with_colours_source_and_locals(width):
    console = Console(file=io.StringIO(), width=width, force_terminal=True)
    try:
        earlier = "CUDA out of memory. Tried to allocate 1.00 GiB."
        raise RuntimeError(FRAGMENTED if earlier else "CUDA error: out of memory")
    except RuntimeError:
        console.print(Traceback(show_locals=True))
    assert [finding.figures for finding in read(console.file.getvalue())] == [parse_figures(FRAGMENTED)]


def test_json_lines():
    record = {"level": "error", "extra": {"rank": 5}, "exc_info": traceback(f"\x1b[31m{ASYNC}\x1b[0m")}
    assert summary(f'{{"step": 1}}\n{json.dumps(record)}\n') == [(2, 5, parse_figures(ASYNC))]


def test_dockers_json_has_a_record_for_each_line():
    lines = traceback(textwrap.fill(FRAGMENTED, 50), prefix="[rank1]: ").splitlines(True)
    log = "\n".join(json.dumps({"log": line, "stream": "stderr", "time": "2025-03-01T10:15:00Z"}) for line in lines)
    assert summary(log) == [(4, 1, parse_figures(FRAGMENTED))]


@pytest.mark.parametrize(
    "log",
    [
        traceback("bad", "KeyError", source="except torch.cuda.OutOfMemoryError:"),
        traceback("bad", "KeyError", source='log("CUDA out of memory")', prefix="[rank0]: "),
        '---> 12     if "CUDA out of memory" in str(error):\n',
        "    except MemoryError:\n",
        "Lower max_duration to avoid CUDA out of memory errors.\n",
        "word error: 3.1, ran out of memory slots\n",
        "",
    ],
)
def test_talk_of_ooms_is_not_one(log):
    assert read(log) == []


CHAIN = "\nThe above exception was the direct cause of the following exception:\n\n"
TIMEOUT = "CUDA error: the launch timed out and was terminated\nSearch for `cudaErrorLaunchTimeout' in" + CUDA_FOOTER


@pytest.mark.parametrize(
    ("log", "ranks"),
    [
        (traceback(oom()) + traceback(oom(), prefix="[rank2]: "), [2]),
        (traceback(oom()) + "Root Cause (first observed failure):\n" + traceback(oom(), prefix="  "), [None]),
        (traceback(oom()) + CHAIN + traceback(oom()), [None]),
        (f"Skipping a batch: {oom()}\n" * 3 + traceback(oom()), [None] * 3),
        (traceback(oom(), prefix="[rank0]: ") + traceback(oom(), prefix="[rank1]: "), [0, 1]),
        ((traceback(oom()) + STEP) * 3, [None] * 3),
        (traceback("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation' in", "RuntimeError"), [None]),
        ("CUDA error: out of memory\n" * 2, [None] * 2),
        (traceback(TIMEOUT, "RuntimeError") * 2, [None]),
        ("NCCL WARN Cuda failure 'out of memory'\n" + traceback(NCCL, "DistBackendError", prefix="[rank1]: "), [1]),
        (traceback(textwrap.fill(HOST, 50), "RuntimeError"), [None]),
        (traceback("std::bad_alloc", "MemoryError"), [None]),
    ],
)
def test_one_finding_for_each_failure(log, ranks):
    assert [finding.rank for finding in read(log)] == ranks


def test_a_cut_off_message_takes_no_figures_from_the_next():
    cut = "CUDA out of memory. Tried to allocate 9.00 GiB. GPU"
    assert [finding.figures for finding in read(f"{cut}\n{oom()}\n")] == [parse_figures(cut), parse_figures(oom())]


@pytest.mark.parametrize("block_bytes", [700, 1000, log_lines.BLOCK_BYTES])
@pytest.mark.parametrize(("gap", "count"), [(0, 300), (170, 12)])
def test_nothing_is_lost_or_repeated_at_a_boundary(monkeypatch, block_bytes, gap, count):
    monkeypatch.setattr(log_lines, "BLOCK_BYTES", block_bytes)
    messages = [oom(requested=2 + n / 100) for n in range(count)]
    log = "".join(STEP * gap + traceback(hard_wrap(message, 40)) for message in messages)
    numbers = [number for number, line in enumerate(log.split("\n"), 1) if line.startswith("torch.")]
    assert summary(log) == [(number, None, parse_figures(text)) for number, text in zip(numbers, messages, strict=True)]


def test_a_log_without_newlines():
    messages = [oom(requested=2 + n / 100) for n in range(20)]
    log = "".join(STEP * (n * 150) + message + " " for n, message in enumerate(messages)).replace("\n", " ")
    assert summary(log) == [(1, None, parse_figures(message)) for message in messages]


@pytest.mark.parametrize(
    ("piece", "times", "pack", "count"),
    [
        (STEP, 400_000, gzip.compress, 1),
        ("x" * KIB, 20_000, bytes, 1),
        pytest.param(traceback(oom()), 15_000, bytes, 15_001, marks=pytest.mark.slow),
    ],
    ids=["gzip", "one line", "all errors"],
)
def test_memory_stays_flat(piece, times, pack, count):
    stream = io.BytesIO(pack((piece * times + LOG).encode()))
    tracemalloc.start()
    try:
        found = sum(1 for _ in explain_log(stream, "train.log", pytest.fail))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == count
    assert peak_bytes < 6 * MIB < len(piece) * times


@pytest.mark.parametrize(
    ("line", "causes"),
    [
        ("srun: error: node7: task 3: Out Of Memory", ["host"]),
        ("slurmstepd: error: 1 oom_kill event. Tasks were OOM Killed.\nsrun: error: task 0: Out Of Memory", ["host"]),
        ("      Reason:       OOMKilled", ["host"]),
        (
            "slurmstepd: Job 4 exceeded memory limit (7 > 6), being killed\nslurmstepd: Exceeded job memory limit",
            ["host"],
        ),
        ("slurmstepd: error: StepId=4.0 exceeded virtual memory limit (7 > 6), being killed", ["host"]),
        ("State: OUT_OF_MEMORY (exit code 0)", ["host"]),
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", ["host"]),
        ("OSError: [WinError 1455] The paging file is too small for this operation to complete.", ["host"]),
        ("RuntimeError: Couldn't open shared file mapping: <torch_12_34>, error code: <1455>", ["host"]),
        ("OSError: [WinError 8] Not enough memory resources are available to process this command", ["host"]),
        ("RuntimeError: bad allocation", ["host"]),
        ("[81.5] Memory cgroup out of memory: Killed process 77 (python3)", ["host"]),
        ("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.", ["host"]),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 4,096 bytes", ["unknown"]),
        ("[F] context.cu:90 Check failed: e == cudaSuccess (2 vs. 0)  Error: out of memory.", ["unknown"]),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", ["unknown"]),
        ("conv.py:9: UserWarning: Plan failed with a cudnnException: cudnn_status: CUDNN_STATUS_NOT_SUPPORTED", []),
    ],
)
def test_what_schedulers_and_other_libraries_print(line, causes):
    assert [finding.diagnosis.cause for finding in read(f"{STEP}{line}\n{STEP}")] == causes


KILLS = [
    "E0301 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 77) of binary: python\n  exitcode  : -9 (pid: 77)",
    "  traceback : Signal 9 (SIGKILL) received by PID 77",
    "[rank: 1] Child process with PID 77 terminated with code -9. Forcefully terminating all other processes\nKilled",
    "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with signal SIGKILL",
    "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>.",
    "subprocess.CalledProcessError: Command '['python']' returned non-zero exit status 137.",
    "[launch.py:321:sigkill_handler] ['python', 'train.py'] exits with return code = -9",
    "srun: error: node7: tasks 0-3: Killed",
    "srun: error: node7: task 0: Exited with exit code 137",
    "mpirun noticed that process rank 2 with PID 0 on node a exited on signal 9 (Killed).",
    "=   KILLED BY SIGNAL: 9 (Killed)",
    "trainer-1 exited with code 137",
    "      Exit Code:    137",
    "Exited (137) 2 minutes ago",
    "run.sh: line 12:  3456 Killed                  python train.py",
    "/bin/sh: 1: Killed",
    "zsh: killed     python train.py",
    "[1]+  Killed                  python train.py",
    "Killed",
    "Epoch 0:  10%|█  | 1/10 [00:01<00:09, 1.1it/s]Killed",
]


@pytest.mark.parametrize("text", KILLS)
def test_sigkill_may_be_the_host(text):
    (error,) = read(f"{STEP * 200}{text}\n12 more lines\n")
    assert (error.line_number, error.diagnosis.candidates) == (201, ("host", "not_oom"))


@pytest.mark.parametrize(
    "text",
    [
        "failed (exitcode: 1) local_rank: 0",
        "exitcode  : -15 (pid: 137)",
        "exit code 1370",
        "early exit 137 of 200 layers",
        "Sending process 77 closing signal SIGKILL",
        "REF: and then he was Killed",
        "hyp 12: killed by the frost",
        "step 137 loss -9",
    ],
)
def test_other_exits_and_other_uses_of_the_word(text):
    assert read(text + "\n") == []


OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
OWN_WORDS = traceback("too many chunks", "MemoryError", source='raise MemoryError("too many chunks")')


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("\n".join(KILLS), [("host", "unknown")]),
        ("Killed\n" + OOM_KILL, [("host", "host")]),
        (OOM_KILL + "srun: error: node7: task 0: Killed\n", [("host", "host")]),
        (traceback(FRAGMENTED) + "srun: error: node7: task 1: Killed\n", [("oom", "fragmentation")]),
        (f"Skipping a batch: {FRAGMENTED}\nKilled\n", [("oom", "fragmentation"), ("host", "unknown")]),
        (traceback(FRAGMENTED) + HANDLING + OWN_WORDS, [("oom", "fragmentation")]),
        (traceback(FRAGMENTED) + CHAIN + traceback("CUDA out of memory: use less"), [("oom", "fragmentation")]),
        (traceback(FRAGMENTED) + CHAIN + traceback("x", "KeyError") + HANDLING + OWN_WORDS, [("oom", "fragmentation")]),
        (
            traceback(FRAGMENTED) + HANDLING + traceback("x", "KeyError") + traceback(HOST, "RuntimeError"),
            [("oom", "fragmentation"), ("host", "host")],
        ),
        (OWN_WORDS, [("host", "unknown")]),
        (traceback("Unable to allocate 9.00 GiB for an array", "MemoryError"), [("host", "host")]),
    ],
)
def test_a_failure_is_reported_without_its_consequences(log, expected):
    assert [(error.kind.value, error.diagnosis.cause) for error in read(log)] == expected


@pytest.mark.parametrize(
    ("function", "source", "is_growing"),
    [
        ("torch_pad_and_concatenate", "result = first.new_full(shape, padding)", True),
        ("dim_zero_cat", "return torch.cat(x, dim=0)", True),
        ("evaluate", "logits = torch.cat([logits, new])", True),
        ("forward", "x = torch.cat([x, skip])", False),
        ("evaluate", "logits = model(batch)", False),
    ],
)
def test_concatenating_the_outputs_of_an_evaluation_may_be_a_leak(function, source, is_growing):
    (error,) = read(traceback(FRAGMENTED, source=source).replace("in step", f"in {function}"))
    assert ("leak" in error.diagnosis.candidates) is is_growing
    assert ("expandable" in error.diagnosis.remedy) is not is_growing


@pytest.mark.parametrize(
    ("earlier", "is_on"),
    [
        ("+ export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", True),
        ("env: {'PYTORCH_ALLOC_CONF': 'max_split_size_mb:64,expandable_segments:True'}", True),
        ("[W] expandable_segments: memory mapping failed with OOM on device 0", True),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False", False),
        (oom(), False),
    ],
)
def test_expandable_segments_are_not_advised_where_the_log_shows_them(earlier, is_on):
    error = read(f"{earlier}\n{STEP * 500}{LOG}")[-1]
    assert error.diagnosis.cause == "fragmentation"
    assert ("expandable" in error.diagnosis.remedy) is not is_on


def test_a_rejected_request_keeps_its_size():
    (error,) = read("CUDA out of memory. Allocation was preemptively rejected. Requested size: 2.00 GiB")
    assert error.figures.requested_bytes == 2 * GIB


def test_the_size_that_wsl_prints_for_a_process_is_no_size():
    figures = parse_figures(
        "this process has 17179869184.00 GiB memory in use. Process 7 has 17179869184.00 GiB memory"
    )
    assert (figures.process_bytes, figures.listed_process_bytes) == (None, ())
