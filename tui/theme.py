"""The two themes. Content names the eight terminal colours, as the command line's does, and these say what they are."""

from rich.terminal_theme import TerminalTheme
from textual.color import Color
from textual.theme import Theme

# The classes that the style sheet knows a screen by, from so many columns or rows.
WIDE, TALL = 160, 34
WIDTHS = [(0, "-narrow"), (110, "-medium"), (WIDE, "-wide")]
HEIGHTS = [(0, "-short"), (TALL, "-tall")]


def _theme(
    name: str, background: str, foreground: str, panel: str, line: str, colours: str
) -> tuple[Theme, TerminalTheme]:
    _black, red, green, yellow, blue, *_ = palette = [panel, *colours.split(), foreground]
    theme = Theme(
        f"eagerdbg-{name}",
        primary=blue,
        error=red,
        success=green,
        warning=yellow,
        foreground=foreground,
        background=background,
        surface=background,
        panel=panel,
        dark=name == "dark",
        variables={"border-blurred": line, "scrollbar": line, "scrollbar-background": background},
    )
    back, fore, *named = (Color.parse(colour).rgb for colour in (background, foreground, *palette))
    return theme, TerminalTheme(back, fore, named)


# The greys are nearly neutral, or a terminal of 256 colours, as is usual over SSH, would round them to bright blues.
# The rest are red, green, yellow, blue, magenta and cyan.
DARK, DARK_COLOURS = _theme(
    "dark", "#17181c", "#d7dae0", "#26282e", "#41454f", "#ff6b7a #8fd67f #f0c566 #6fa8ff #c99bff #5fd0d8"
)
LIGHT, LIGHT_COLOURS = _theme(
    "light", "#fdfdfd", "#22252b", "#e9eaec", "#bcbfc6", "#c81e35 #22762c #8f6200 #1d5fd0 #8036c4 #08737d"
)
