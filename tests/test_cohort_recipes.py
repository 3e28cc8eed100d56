"""The example commands of docs/cohorts.md, on simulated exports with the columns that their sources have."""

import re
import shlex

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from helpers import ROOT, assert_cli_fails, assert_cli_succeeds
from test_audit import simulate_illness_death

from survpfn import SurvPFN

X, OVERALL, FREE, RELAPSED = simulate_illness_death(200)
IDS, DEAD, DAYS = "S-" + X.index.astype(str), OVERALL.event == 1, pd.Series(OVERALL.time)
START = pd.Series(pd.Timestamp("2010") + pd.to_timedelta(X.index * 37 % 900, "D"))
END = START + pd.to_timedelta(DAYS, "D")


def write_tcga(path):
    case = {
        "case_id": [f"{hash(float(i) + 0.1):x}" for i in X.index],
        "case_submitter_id": IDS,
        "project_id": "TCGA-XX",
        "age": X.age,
        "days_to_death": DAYS.where(DEAD),
        "vital_status": np.where(DEAD, "Dead", "Alive"),
        "year_of_death": END.dt.year.where(DEAD),
        "days_to_last_follow_up": DAYS.mask(DEAD, (DAYS // 2).where(X.index % 2 == 0)),
        "tumor_stage": np.nan,
    }
    rows = [
        pd.DataFrame(case).assign(treatment_or_therapy=np.resize(answers, 200), treatment_type=f"{kind} Therapy, NOS")
        for kind, answers in (("Pharmaceutical", ["yes", "no"]), ("Radiation", ["no", "no", "yes"]))
    ]
    pd.concat(rows).sort_index().to_csv(path, sep="\t", index=False, na_rep="'--")


def write_cbioportal(path):
    table = {
        "PATIENT_ID": IDS,
        "AGE": X.age,
        "OS_STATUS": np.where(DEAD, "1:DECEASED", "0:LIVING"),
        "OS_MONTHS": (DAYS / 30.44).round(2),
        "DFS_STATUS": np.where(RELAPSED, "1:Recurred/Progressed", "0:DiseaseFree"),
        "DFS_MONTHS": (FREE.time / 30.44).round(2),
    }
    comments = "#" + "\t".join(name.title() for name in table) + "\n#" + "\t".join("111111") + "\n"
    path.write_text(comments + pd.DataFrame(table).to_csv(sep="\t", index=False))


def write_adtte(path):
    treated_until = START + pd.to_timedelta(np.minimum(FREE.time, 400), "D")
    subject = pd.DataFrame({"STUDYID": "X1", "USUBJID": IDS, "AGE": X.age, "STARTDT": START, "TRTEDT": treated_until})
    rows = [
        subject.assign(
            PARAMCD=code,
            AVAL=endpoint.time,
            ADT=START + pd.to_timedelta(endpoint.time - 1, "D"),
            CNSR=np.where(endpoint.event, 0, 1 + X.index % 2),
            EVNTDESC=np.where(endpoint.event, "Event", "Last known alive"),
        )
        for code, endpoint in (("OS", OVERALL), ("PFS", FREE))
    ]
    pyreadstat.write_xport(pd.concat(rows), str(path))


def write_redcap(path):
    record = pd.DataFrame({"record_id": X.index + 1})
    rows = [
        record.assign(redcap_event_name="baseline_arm_1", enrolled_on=START, age=X.age),
        record.assign(redcap_event_name="month_6_arm_1", weight=X.score)[DAYS > 180],
        record.assign(redcap_event_name="closeout_arm_1", last_contact=END, died=OVERALL.event),
    ]
    pd.concat(rows).sort_index(kind="stable").to_csv(path, index=False)


PAGE = (ROOT / "docs/cohorts.md").read_text(encoding="utf-8").replace("\\\n", "")
COMMANDS = dict(
    zip(
        (write_tcga, write_cbioportal, write_adtte, write_redcap),
        re.findall(r"```bash\nsurvpfn (.*)\n", PAGE),
        strict=True,
    )
)


@pytest.mark.parametrize("write", COMMANDS, ids=lambda write: write.__name__)
def test_documented_command_reads_its_export(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = shlex.split(COMMANDS[write])
    write(tmp_path / command[1])
    assert f"200 rows: {DEAD.sum()} events" in assert_cli_succeeds(*command).output
    model = SurvPFN.load(command[-1])
    assert {name.lower() for name in model.schema_.names} - {"startdt"} == {"age"}
    if dropped := re.findall(r"--drop (?!treatment)\w+", COMMANDS[write]):
        assert " ".join(dropped) + "\n" in assert_cli_fails(*shlex.split(re.sub(r"--drop \w+", "", COMMANDS[write])))
