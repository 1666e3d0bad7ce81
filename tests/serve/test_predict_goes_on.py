"""A `predict` that was stopped goes on from where it was, and gives what an unbroken one gives."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from simulated_sites import command

from mabn_fast import Adapter, predict


class Job:
    """Runs predict, counts its work, and can break in before its nth batch."""

    def __init__(self, run, monkeypatch):
        self.run, scores_of, adapt_to = run, Adapter.scores_of, Adapter.adapt_to_each

        def scores(*arguments):
            if self.batches == self.stop_at:
                self.stop()
            self.batches += 1
            return scores_of(*arguments)

        def adapt(adapter, sites, *arguments, **options):
            self.sites += len(sites)
            return adapt_to(adapter, sites, *arguments, **options)

        monkeypatch.setattr(Adapter, "scores_of", scores)
        monkeypatch.setattr(Adapter, "adapt_to_each", adapt)

    def __call__(self, flags="", out="out/p.csv", stop_at=None):
        self.batches, self.sites, self.stop_at = 0, 0, stop_at
        return command(predict, self.run, "cameras", *flags.split(), "--out", out)

    def stop(self):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # or the next line ends the tests
        signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def job(trained, sites, site_file, tmp_path, monkeypatch):
    """Three sites of two batches each, or five batches in all."""
    run = trained()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sites, "cameras")
    shutil.copy(site_file, "site")
    Path("out").mkdir()
    Path("out/p.csv").write_text("older")
    return Job(run, monkeypatch)


def assert_whole(job, flags=""):
    job(flags, out="unbroken.csv")
    assert Path("out/p.csv").read_bytes() == Path("unbroken.csv").read_bytes()
    assert os.listdir("out") == ["p.csv"]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("--site site", (2, 0)),
        ("--each-site --support 12", (3, 2)),
        ("--each-site --support 12 --method tent", (3, 2)),
        ("--each-site", (3, 3)),  # such small sites share a pass, which is repeated whole
    ],
)
def test_after_sigterm_only_the_rest_is_done(job, capsys, flags, left):
    Path("cameras/east/damaged.png").write_text("no image")
    assert job(flags, stop_at=3) == 143
    assert "same command again" in capsys.readouterr().err
    assert Path("out/p.csv").read_text() == "older" and sorted(os.listdir("out")) == [
        "p.csv",
        "p.csv.progress",
    ]
    assert job(flags) == 1 and (job.batches, job.sites) == left
    errors = capsys.readouterr().err
    assert "damaged.png" in errors and "36 of 37" in errors
    assert_whole(job, flags)


@pytest.mark.parametrize(("cut", "left"), [(0, 2), (1, 3), (40, 3)])
def test_after_a_kill_even_amid_a_line(job, cut, left):
    stop = job.stop
    job.stop = lambda: shutil.copytree("out", "as a kill leaves it") and stop()
    job(stop_at=3)
    shutil.rmtree("out")
    os.rename("as a kill leaves it", "out")
    os.truncate("out/p.csv.progress", os.path.getsize("out/p.csv.progress") - cut)
    assert not any(name.startswith(".") for name in os.listdir("out"))
    assert job() == 0 and job.batches == left
    assert_whole(job)


def overwrite(job, trained):
    """With as many bytes, and the old time."""
    before = os.stat(file := Path("cameras/east/dog/0.png"))
    file.write_bytes(Path("cameras/west/=cat/0.png").read_bytes().ljust(before.st_size)[: before.st_size])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        ("", None, "--site site"),
        ("", None, "--value-range 0 4095"),
        ("--each-site", None, "--each-site --support 5"),
        ("--each-site", None, "--each-site --method adabn"),
        ("", overwrite, ""),
        ("", lambda *_: os.remove("cameras/east/dog/0.png"), ""),
        ("", lambda job, trained: setattr(job, "run", trained("--seed 1")), ""),
        ("--site site", lambda *_: Path("site").write_bytes(Path("site").read_bytes()), "--site site"),
    ],
)
def test_another_job_uses_none_of_the_work(job, trained, capsys, before, change, after):
    job(before, stop_at=3)
    if change:
        change(job, trained)
    job(after)
    assert "Starting anew" in capsys.readouterr().err and job.batches >= 5
    assert_whole(job, after)


def test_a_mistyped_command_loses_no_work(job):
    job(stop_at=3)
    assert job("--site site", stop_at=1) == 143 and job("--each-site --method tnet") == 2
    assert job() == 0 and job.batches == 2


def test_two_jobs_do_not_share_an_output(job, capsys):
    job.stop = lambda: print("second:", command(predict, job.run, "cameras", "--out", "out/p.csv"))
    assert job(stop_at=1) == 0
    printed = capsys.readouterr()
    assert "second: 2" in printed.out + printed.err and "in use" in printed.err
    assert_whole(job)


def test_a_users_file_of_the_same_name_is_kept(job):
    Path("out/p.csv.progress").write_text("mine")
    assert job() == 2 and Path("out/p.csv.progress").read_text() == "mine"
