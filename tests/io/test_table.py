import numpy as np
import pytest

from tests.io.writers import text_rows

POINTS = np.array([[1.5, -2.25, 3, 0.5], [4, 5.5, -6.75, 0.25]], np.float32)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2.25 3 0.5\n4 5.5 -6.75 0.25",
        "  1.5   -2.25   3  0.5 \r\n\r\n  4   5.5  -6.75  0.25 \r\n",
        "1.5,-2.25,3,0.5,\r4,5.5,-6.75,0.25,\r",
        "Intensity, Z, Y, X\n0.5, 3, -2.25, 1.5\n0.25, -6.75, 5.5, 4\n",
        "\ufeffx;y;z;reflectance\n1,5;-2,25;3;0,5\n;;;\n4;5,5;-6,75;0,25\n;;;\n",
        "sep=;\nScan 12 of 2024;;;\n\nx;y;z;i\nm;m;m;\n1.5;-2.25;3;0.5\n4;5.5;-6.75;0.25\n",
        "1,5\t-2,25\t3\t0,5\n4\t5,5\t\u22126,75\t0,25\n",
        '"x","y","z","intensity"\n"1,5","-2,25","3","0,5"\n"4","5,5","-6,75","0,25"\n',
        "//X Y Z Intensity\n2\n1.5 -2.25 3 0.5\n4 5.5 -6.75 0.25\n",
        "# made by a tool, version 1 2 3\n# x [m] y [m] z [m] intensity\n1.5 -2.25 3 0.5\n# more\n4 5.5 -6.75 0.25\n",
        "2\n1.5 -2.25 3 0.5\n4 5.5 -6.75 0.25\n",
        ',x,y,z,intensity,tag\n0,1.5,-2.25,3,0.5,road\n1,4,5.5,-6.75,0.25,"car, red"\n',
        ",0,1,2,3\n0,1.5,-2.25,3,0.5\n1,4,5.5,-6.75,0.25\n",
        "0,1,2,3\n1.5,-2.25,3.0,0.5\n4.0,5.5,-6.75,0.25\n",
        "intensity,Points:0,Points:1,Points:2\n0.5,1.5,-2.25,3\n0.25,4,5.5,-6.75\n",
        "Northing (m)|Easting (m)|Elevation (m)|Intensity\n-2.25|1.5|3|0.5\n5.5|4|-6.75|0.25\n",
        "x,y,z,intensity\n1.5,-2.25,3,0.5\nx,y,z,intensity\n4,5.5,-6.75,0.25\n",
        ",,,,\n,1.5,-2.25,3,0.5\n,4,5.5,-6.75,0.25\n",
    ],
)
def test_tables_as_tools_and_spreadsheets_write_them(read, text):
    cloud = read("a.csv", text)
    assert cloud.fields == ("x", "y", "z", "intensity")
    np.testing.assert_array_equal(cloud.points, POINTS)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings(read, encoding):
    text = "Straße\nx\ty\tz\tintensity\n" + text_rows(POINTS, "\t")
    np.testing.assert_array_equal(read("a.txt", text.encode(encoding)).points, POINTS)


def test_a_missing_value_is_nan_and_keeps_its_row(read):
    cloud = read("a.csv", "x,y,z,intensity\n1,2,3,\n,5,6,NA\nnan,8,9,1\n")
    np.testing.assert_array_equal(cloud.points, [[1, 2, 3, np.nan], [np.nan, 5, 6, np.nan], [np.nan, 8, 9, 1]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x;y;z\n1.234;2,5;3\n", "line 2: .* both commas and points"),
        ("x;y;z\n1.234,5;2;3\n", "line 2: expected a plain number for x, got '1.234,5'"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2 has 6 cells, but the header has 3"),
        ("1,2,3\n4,5,6,7\n", "line 2 has 4 cells"),
        ("1.0,2.x,3.0\n4,5,6\n", "line 1: expected a plain number for y"),
        ("lat,lon,alt\n1,2,3\n", "expected columns named x, y and z, got 'lat, lon, alt'"),
        ("x,y,z,X\n1,2,3,4\n", "one column named x"),
        ("".join(f"{row},2.5,3.5,4.5\n" for row in range(1, 20)), "counts the rows"),
        ("scan,time,class,score,x,y,z,dx,dy,dz,yaw\na,,Car,1,1,1,1,1,1,1,0\n", "table of detections"),
        ("//X Y Z\n3\n1 2 3\n", "promises 3 points, but 1 follow"),
        ("x,y,z\n#DIV/0!,2,3\n4,5,6\n", "line 2: expected a plain number for x"),
        ("x,y,z\n", "found none"),
        ("x,y\n1,2\n", "found none"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read("a.csv", text)


def test_a_long_table_with_an_empty_row_deep_inside_and_a_fault_deeper(read, points):
    rows = text_rows(points, ";").replace(".", ",")
    text = f"x;y;z;i\n{rows * 3};;;\n{rows}"
    np.testing.assert_array_equal(read("a.csv", text).points, np.tile(points, (4, 1)))
    with pytest.raises(ValueError, match=f"line {4 * len(points) + 3:,}: expected a plain number for z"):
        read("a.csv", text + "1;2;three;4\n")
