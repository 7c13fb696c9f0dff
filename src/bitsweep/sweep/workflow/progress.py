"""Passes Snakemake's own events on to the display, if there is one."""

import logging
from collections import Counter, defaultdict
from dataclasses import replace
from statistics import fmean
from typing import Any

from bitsweep.results.step_time import StepTime
from bitsweep.support.events import Event, has_display, post, step_name


class _Relay(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._started: dict[int, Event] = {}

    def emit(self, record: logging.LogRecord) -> None:
        facts = vars(record)
        if (kind := facts.get("event")) == "job_info" and facts["log"]:
            event = Event("started", step_name(facts["log"][0]), facts["rule_name"])
            post(self._started.setdefault(facts["jobid"], event))
        elif kind == "job_finished" and (started := self._started.get(facts["job_id"])):
            post(replace(started, kind="finished"))
        elif kind == "job_error" and (started := self._started.get(facts["jobid"])):
            post(replace(started, kind="failed"))


def post_progress(workflow: Any) -> None:
    from snakemake.logging import logger

    if has_display():
        rules = Counter(job.rule.name for job in workflow.dag.needrun_jobs() if job.log)
        earlier = defaultdict(list)
        for step in StepTime.of_logs(str(job.log[0]) for job in workflow.dag.jobs if job.log):
            earlier[step.rule].append(step.seconds)
        seconds = {rule: fmean(times) for rule, times in earlier.items()}
        post(Event("planned", counts=dict(rules), seconds=seconds))
        logger.addHandler(_Relay())
