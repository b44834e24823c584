"""predict's output files. To add one, write a module that defines WRITER and list it here."""

# Each module's name is also its command-line flag and its argument of `deeplab.predict`.
OPTIONAL_OUTPUTS = {
    "overlay": "also write NAME_overlay.png",
}
