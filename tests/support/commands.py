"""`vllm-ssd` in the test's own process."""

from vllm_ssd import cli


def run(capsys, *argv):
    try:
        code = cli.main(list(map(str, argv)))
    except SystemExit as exit:
        code = exit.code
    out, err = capsys.readouterr()
    return code, out + err
