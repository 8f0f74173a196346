"""Runs a table of checks on several ranks, and collects what each of them found."""

import datetime
import json
import multiprocessing
import os
import subprocess
import sys
import traceback

import pytest
import torch.distributed as dist


def join_group(backend, rank, count, folder):
    store, wait = dist.FileStore(str(folder / "store"), count), datetime.timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=wait)


def run_checks(checks, argument_of, folder):
    """Writes each check's traceback, or None, as it goes. Then it leaves the group."""
    faults = {}
    for name, check in checks.items():
        try:
            check(argument_of(name))
            faults[name] = None
        except (Exception, pytest.fail.Exception):
            faults[name] = traceback.format_exc()
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()


def fork_ranks(run_rank, count, *arguments):
    """Calls `run_rank(rank, *arguments)` in a process for each rank, and waits for all."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


def collect_reports(module_and_arguments, device, count, folder, timeout):
    """Runs a module's ranks. Returns what each found, and all that they printed."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", *module_and_arguments, folder]
    try:
        output = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=timeout
        ).stderr
    except subprocess.TimeoutExpired as error:
        output = f"{error}\n{error.stderr}"
    files = [folder / f"{rank}.json" for rank in range(count)]
    return [json.loads(file.read_text()) if file.exists() else {} for file in files], output
