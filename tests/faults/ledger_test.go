package faults

// Numbered writes, and what the client of each was told.

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

type ledger struct {
	lock sync.Mutex
	// By the write's number.
	fates []fate
	// When each node last acknowledged a write, and the longest that one took to do so again.
	lastCommit     map[*node]time.Time
	longestSilence time.Duration
}

// next numbers a write, which counts as refused until it is settled.
func (l *ledger) next() int {
	l.lock.Lock()
	defer l.lock.Unlock()
	l.fates = append(l.fates, refused)
	return len(l.fates) - 1
}

func (l *ledger) settle(number int, told fate, by *node) {
	l.lock.Lock()
	defer l.lock.Unlock()
	l.fates[number] = told
	if told != committed {
		return
	}
	if l.lastCommit == nil {
		l.lastCommit = map[*node]time.Time{}
	}
	if last, ok := l.lastCommit[by]; ok {
		l.longestSilence = max(l.longestSilence, time.Since(last))
	}
	l.lastCommit[by] = time.Now()
}

// silence is the longest that a node went without acknowledging a write, up to `end`.
func (l *ledger) silence(end time.Time) time.Duration {
	longest := l.longestSilence
	for _, last := range l.lastCommit {
		longest = max(longest, end.Sub(last))
	}
	return longest
}

// compare is given how many times the database has each write.
func (l *ledger) compare(times map[int]int) error {
	for number, fate := range l.fates {
		if times[number] > 1 || fate == committed && times[number] == 0 || fate == refused && times[number] == 1 {
			return fmt.Errorf("write %d was made %d times, but its client was told fate %d", number, times[number], fate)
		}
	}
	return nil
}

func (l *ledger) counts() (counts [3]int) {
	for _, fate := range l.fates {
		counts[fate]++
	}
	return
}

// compareRows compares with a query that gives a write's number each time that it was made.
func (l *ledger) compareRows(ctx context.Context, conn *pgx.Conn, query string) error {
	times, number := map[int]int{}, 0
	rows, _ := conn.Query(ctx, query)
	_, err := pgx.ForEachRow(rows, []any{&number}, func() error {
		times[number]++
		return nil
	})
	return cmp.Or(err, l.compare(times))
}
