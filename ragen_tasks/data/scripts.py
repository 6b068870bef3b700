"""What comparing texts needs to know about writing systems, as classes for the `regex` package's V1 syntax."""

#: A letter of a script that puts no spaces between words.
UNSPACED = (
    r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}"
    r"\p{Tai_Tham}\p{Tai_Le}\p{New_Tai_Lue}\p{Javanese}\p{Balinese}]&&[\p{L}\p{Nl}]]"
)

#: Zero-width spaces and joiners, soft hyphens, direction marks, variation selectors and byte-order marks.
INVISIBLE = r"\p{Default_Ignorable_Code_Point}"
