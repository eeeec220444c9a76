"""Ctrl-C during long work, and leaving the interpreter while a daemon thread is at work."""

import pytest
from support import run_python


@pytest.mark.parametrize("verb", ["autotune", "profile", "check"])
def test_ctrl_c_stops_the_harness_and_leaves_it_usable(verb, own_cache):
    """The call would outlast the script's time limit."""
    script = f"""
        import os, signal, threading, opkiln
        q, small = opkiln.fake((1, 2**17, 1, 64), "float32"), opkiln.fake((8, 8), "float32")
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            opkiln.attention.{verb}(q, q, q, target="cpu")
        except KeyboardInterrupt:
            print(opkiln.matmul.check(small, small, target="cpu").passed)
    """
    assert run_python(script, OPKILN_NUM_THREADS=1) == "True"


WORK = {
    "calls": "opkiln.rms_norm(x)",
    "compiles": "kernel.compile(opkiln.fake((4, 8 * step), 'float32'), target='sm_90')",
    "checks": "opkiln.rms_norm.check(x, target='cpu')",
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("seconds", [0.02, 0.3])
def test_leaving_while_a_daemon_thread_works(work, seconds, own_cache):
    script = f"""
        import itertools, threading, time, numpy, opkiln
        x = numpy.ones((512, 512), "float32")
        kernel = opkiln.rms_norm.kernels(x, target="sm_90")[0]

        def work():
            for step in itertools.count(1):
                {WORK[work]}

        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        time.sleep({seconds})
        print("leaving")
    """
    assert run_python(script) == "leaving"
