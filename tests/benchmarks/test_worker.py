import os

import pytest

from benchmarks.worker import Worker, WorkerLostError

ANNOUNCE = "from benchmarks.worker import announce; announce('a peer', {}); "


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (ANNOUNCE.format(0.05) + "import time; time.sleep(60)", "stalled for 0.05 s"),
        (ANNOUNCE.format(60) + "import os; os._exit(1)", "its process died"),
        (ANNOUNCE.format(60) + "raise RuntimeError('a fault\\nand more')", "a fault"),
    ],
    ids=["stall", "death", "error"],
)
def test_a_lost_worker_names_its_culprit_and_is_replaced(program, reason):
    worker = Worker()
    try:
        first = worker.call(os.getpid)
        assert first == worker.call(os.getpid) != os.getpid()
        with pytest.raises(WorkerLostError) as lost:
            worker.call(exec, program)
        assert (lost.value.culprit, str(lost.value)) == ("a peer", reason)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        assert worker.call(abs, -1) == 1
    finally:
        worker.stop()
