"""What a large table costs: python -m benchmarks.tables [ROWS ...]

For each size, a new process imports a CSV file with its rows in random order, and then trains BC on
the dataset for one pass.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import everyturn as et

LENGTH, SENSORS, BATCH = 100, [f"sensor_{i}" for i in range(6)], 1024


def write_table(path, rows):
    rng, writer = np.random.default_rng(0), None
    for numbers in np.array_split(rng.permutation(rows), max(rows // 250_000, 1)):
        sensors = rng.normal(50, 10, (len(SENSORS), len(numbers))).round(2)
        table = pa.table(
            dict(zip(SENSORS, sensors, strict=True))
            | {
                "run": numbers // LENGTH,
                "at": np.datetime64("2024-01-01T00:00:00") + numbers * 60,
                "shift": pa.array(["day", "night"]).take(numbers % 2),
                "valve": pa.array(["shut", "hold", "open"]).take(np.digitize(sensors[0], [45, 55])),
                "gain": sensors[1],
            }
        )
        writer = writer or csv.CSVWriter(path, table.schema)
        writer.write(table)
    writer.close()


def peak_mb():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measured(path):
    """The CPU seconds of importing and of training, the peak after each, and the last loss."""
    import_table, start = et.import_table, time.process_time()
    columns = {"episode": "run", "time": "at", "action": "valve", "reward": "gain"}
    with redirect_stdout(None):
        dataset = import_table(
            path, path.with_suffix(""), obs=[*SENSORS, "shift"], ends="truncated", **columns
        )
    importing, first_peak = time.process_time() - start, peak_mb()
    trainer, algorithm = et.Trainer, et.BC(batch_size=BATCH, hidden=(64, 64))
    start = time.process_time()
    result = trainer(None, algorithm, dataset=dataset, threads=1).train(dataset.agent_steps)
    loss = result["policies"]["policy"]["loss"]
    return importing, time.process_time() - start, first_peak, peak_mb(), loss


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    for rows in [int(float(each)) for each in sys.argv[1:]] or [10**6, 10**7]:
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawn) as pool:
            write_table(path := Path(scratch, "table.csv"), rows)
            print(
                "{:,} rows: {:.1f} s to import and {:.1f} s to train, with a peak of {:,.0f} MB "
                "and then {:,.0f} MB; loss {:.3f}".format(
                    rows, *pool.submit(measured, path).result()
                ),
                flush=True,
            )
