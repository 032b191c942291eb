import pytest

import pillarkit as pk
from tests.io.writers import FILES


@pytest.fixture
def folder(tmp_path, points):
    others = {
        "README.txt": "Recorded on 3 days in 2024 with 2 sensors.\n",
        "poses.txt": "1 0 0 0 0 1 0 0 0 0 1 0\n",
        "labels/1.txt": "1 2 3 4 2 1.5 0.1 Car\n",
        "labels/2.txt": "",
        "results.csv": "scan,time,class,score,x,y,z,dx,dy,dz,yaw\n",
        "._scan2.pcd": "a resource fork",
        ".cache/old.bin": "hidden",
    }
    scans = {
        "scan10.bin": "kitti.bin",
        "scan2.PCD": "binary.pcd",
        "scan3.txt": "bare.xyz",
        "z [1]/deep.csv": "header.csv",
    }
    files = {name: text.encode() for name, text in others.items()} | {
        name: FILES[kind](points[:300]) for name, kind in scans.items()
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "z [1]/loop").symlink_to(tmp_path)
    return tmp_path


def names(sources):
    return [cloud.name for cloud in pk.frames(sources)]


def test_a_folder_gives_its_scans_in_natural_order_and_nothing_else(folder):
    assert names(folder) == ["scan2", "scan3", "scan10", "deep"]
    assert pk.read(folder, index=2).name == "scan10"


def test_globs_and_lists(folder):
    assert names(f"{folder}/scan?.*") == ["scan2", "scan3"]
    assert names([folder / "z [1]/deep.csv", folder / "*.bin"]) == ["deep", "scan10"]
    assert pk.read(folder / "*.bin").name == "scan10"


def test_a_damaged_text_scan_among_its_like_is_not_passed_over(folder):
    (folder / "scan4.txt").write_bytes(b"")
    with pytest.raises(ValueError, match=r"scan4\.txt: .* empty"):
        names(folder)


def test_files_are_read_only_when_their_turn_comes(folder):
    (folder / "scan10.bin").write_bytes(b"bad")
    clouds = pk.frames(folder)
    assert [next(clouds).name, next(clouds).name] == ["scan2", "scan3"]
    with pytest.raises(ValueError, match=r"scan10\.bin"):
        next(clouds)


def test_finding_nothing_is_an_error(folder):
    for source in (folder / "labels", folder / "*.laz"):
        with pytest.raises(ValueError, match="found none"):
            pk.frames(source)
