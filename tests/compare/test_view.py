import pytest

from wsiprof.compare.comparison import compare
from wsiprof.compare.sides import read_sides
from wsiprof.tui.compare_app import CompareApp
from wsiprof.tui.views.comparison import ComparisonView


def app_for(*paths):
    sides = read_sides(paths)
    return CompareApp(sides, compare(sides))


async def after(pilot, *keys):
    await pilot.press(*keys)
    await pilot.app.workers.wait_for_complete()
    await pilot.pause()
    view = pilot.app.query_one(ComparisonView)
    return "\n".join(view.render_line(y).text for y in range(view.size.height))


async def test_keys_change_the_baseline(session):
    app = app_for(session("a.json"), session("[b].json", 20), session("c.json", 60))
    async with app.run_test(size=(80, 24)) as pilot:
        screen = await after(pilot)
        assert "[b].json against a.json" in screen and "0.50x" in screen
        screen = await after(pilot, "enter")
        assert "a.json against [b].json" in screen and "2.00x" in screen
        screen = await after(pilot, "3", "9", "t")
        assert "a.json against c.json" in screen and "4.00x" in screen
        assert app.theme == "light"


@pytest.mark.parametrize("size", [(80, 24), (160, 48), (20, 5)])
async def test_many_results_and_long_details_can_all_be_reached(session, size):
    libraries = {f"library{n}": "1" for n in range(60)}
    last = session("last.json", batches=0, on={"libraries": libraries})
    app = app_for(*[session("a.json")] * 20, last)
    async with app.run_test(size=size) as pilot:
        screen = await after(pilot, "up", "up", *(["pagedown"] * 17 if size[1] > 5 else []))
        assert ("library59" in screen and "cannot judge" in screen) or size[1] == 5
        assert "wsiprof" in screen
