import shlex

from PIL import Image
from tiny_runs import train

from mabn_fast import score


def test_the_demo_ends_with_a_picture_and_a_command_that_works(tmp_path, capsys):
    train(tmp_path, "--method blend --joint-steps 20 --validations 1")
    program, command, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (program, command) == ("mabn-fast", "score") and score.main(words) == 0
    assert capsys.readouterr().out.count("camera4") >= 4
    assert min(Image.open(tmp_path / "before-after.png").size) > 500
